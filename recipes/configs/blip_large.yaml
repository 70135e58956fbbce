# PPO on BLIP-large with the tally of true and false claims. Add --dataset_name and --output_dir.
model_name_or_path: Salesforce/blip-image-captioning-large
by_claims: true
false_claim_cost: 3.0  # At 1, captions gain more details, and more mistakes with them.
detail_weight: 1.0
object_weight: 0.25  # Otherwise "surf board" earns more than "surfboard", and "animals" is safer than "sheep".
per_device_train_batch_size: 8
num_generations: 8
temperature: 0.5
learning_rate: 1.0e-5
beta: 0.03
max_steps: 64
eval_photos: 16
eval_steps: 32
logging_steps: 4
save_steps: 32
