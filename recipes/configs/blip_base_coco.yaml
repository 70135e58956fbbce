# PPO on BLIP-base with COCO's training photos. A starting point: these settings have not been run.
model_name_or_path: Salesforce/blip-image-captioning-base
dataset_name: data/coco/annotations/captions_train2017.json
instances: data/coco/annotations/instances_train2017.json
output_dir: runs/blip-base-coco
per_device_train_batch_size: 16
num_generations: 8
learning_rate: 2.0e-6
warmup_steps: 20
max_steps: 2000
eval_photos: 500
eval_steps: 100
save_steps: 200
activation_checkpointing: true
