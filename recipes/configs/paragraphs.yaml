# PPO on SmolVLM's descriptions with the strict grade. Add --dataset_name and --output_dir.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
prompt: Describe this image in detail.
use_peft: true
max_completion_length: 96  # Up to 300 needs no other change, and takes longer.
per_device_train_batch_size: 4
num_generations: 6
num_iterations: 1
temperature: 0.5
learning_rate: 5.0e-4
beta: 0.01
max_steps: 24
eval_photos: 16
eval_steps: 12
logging_steps: 4
save_steps: 12
