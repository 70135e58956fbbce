#!/usr/bin/env bash
# Tune one BLIP in three ways, and SmolVLM in one, and compare each with its start on Flickr8k's dev photos.
# A run whose output exists is not repeated.
set -euo pipefail

data="--dataset_name data/flickr8k"
smolvlm=HuggingFaceTB/SmolVLM-256M-Instruct
run() {
    local folder=runs/$1
    shift
    compgen -G "$folder/*model.safetensors" > /dev/null || accelerate launch "$@" --output_dir "$folder"
}

run small-blip recipes/sft_blip.py $data --vision_encoder google/vit-base-patch32-224-in21k --decoder_layers 2 \
    --eval_photos 300 --feature_cache runs/features
run ppo recipes/ppo_blip.py --config recipes/configs/flickr8k.yaml
run ppo-cosine recipes/ppo_blip.py --config recipes/configs/flickr8k.yaml --reward_name_or_path cosine --eval_photos 64
run grpo recipes/grpo_blip.py $data --model_name_or_path runs/small-blip --num_iterations 2 --max_steps 80 \
    --eval_steps 40
python benchmarks/captioners.py data/flickr8k runs/small-blip runs/ppo-cosine runs/ppo runs/grpo

run ppo-smolvlm recipes/ppo_blip.py $data --model_name_or_path $smolvlm --use_peft --num_generations 4 \
    --max_steps 40 --eval_steps 20 --eval_photos 32 --feature_cache runs/features
python benchmarks/captioners.py data/flickr8k $smolvlm runs/ppo-smolvlm
