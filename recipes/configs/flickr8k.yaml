# The run that docs/results.md reports, from the BLIP that recipes/sft_blip.py builds.
model_name_or_path: runs/sft
dataset_name: data/flickr8k
heldout_ratings: data/flickr8k
feature_cache: runs/features
output_dir: runs/ppo
max_steps: 240
eval_photos: 300
eval_steps: 80
