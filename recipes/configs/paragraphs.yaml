# PPO on SmolVLM's descriptions with the tally of true and false claims. Add --dataset_name and --output_dir.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
prompt: Describe this image in detail.
by_claims: true
false_claim_cost: 1.5
object_weight: 0.5
repetition_weight: 1.0
use_peft: true
max_completion_length: 96  # Up to 300 needs no other change, and takes longer.
per_device_train_batch_size: 4
num_generations: 6
num_iterations: 1
temperature: 0.5
credit_decay: 0.9
learning_rate: 5.0e-4
beta: 0.01
max_steps: 24
eval_photos: 16
eval_steps: 12
logging_steps: 4
save_steps: 12
