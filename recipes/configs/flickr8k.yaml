# PPO on Flickr8k, with rho and calibration tracked.
# `recipes/sft_blip.py --dataset_name data/flickr8k --output_dir runs/small-blip` builds its BLIP.
model_name_or_path: runs/small-blip
dataset_name: data/flickr8k
heldout_ratings: data/flickr8k
feature_cache: runs/features
output_dir: runs/ppo
use_peft: false
max_steps: 80
eval_photos: 300
eval_steps: 40
