#!/usr/bin/env bash
# Tune a small BLIP and SmolVLM with each scorer, and compare them on Flickr8k's dev photos.
# A run whose output exists is not repeated.
set -euo pipefail

run() {
    local folder=runs/$1
    shift
    compgen -G "$folder/*model.safetensors" > /dev/null ||
        accelerate launch "$@" --dataset_name data/flickr8k --feature_cache runs/features --output_dir "$folder"
}

run small-blip recipes/sft_blip.py --vision_encoder google/vit-base-patch32-224-in21k --decoder_layers 2 --eval_photos 300
blip=(--model_name_or_path runs/small-blip --keep_best false)
for reward in cosine fast; do
    run blip-$reward recipes/best_of_n.py "${blip[@]}" --reward_name_or_path $reward --max_steps 96 --eval_steps 16
done
run blip-strict recipes/best_of_n.py "${blip[@]}" --reward_name_or_path strict --max_steps 96 --eval_steps 96 --eval_photos 2
run blip-ppo recipes/ppo_blip.py "${blip[@]}" --max_steps 64 --eval_steps 16
python benchmarks/captioners.py data/flickr8k runs/small-blip runs/blip-{cosine,fast,strict,ppo}

smolvlm=HuggingFaceTB/SmolVLM-256M-Instruct
for reward in cosine fast strict; do
    run smolvlm-$reward recipes/ppo_blip.py --model_name_or_path $smolvlm --reward_name_or_path $reward --use_peft \
        --learning_rate 3e-4 --per_device_train_batch_size 4 --num_generations 4 --max_steps 64 --eval_steps 64 --eval_photos 2
done
python benchmarks/captioners.py data/flickr8k $smolvlm runs/smolvlm-{cosine,fast,strict}
