# PPO on BLIP-large with the strict grade. Add --dataset_name and --output_dir.
model_name_or_path: Salesforce/blip-image-captioning-large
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
