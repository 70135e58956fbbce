#!/usr/bin/env bash
# Make the packaged reward again, in runs/reward, from data/flickr8k and data/coco (see docs/reward.md).
# A stage whose output exists is not repeated.
set -euo pipefail

# A captioner, and a first reward with a vocabulary, a form critic and linear heads.
[ -f runs/sft/model.safetensors ] || accelerate launch recipes/sft_blip.py --dataset_name data/flickr8k \
    --eval_photos 300 --feature_cache runs/features --output_dir runs/sft
[ -f runs/first-reward/model.safetensors ] || vqar-reward train --ratings data/flickr8k \
    --backbone google/siglip2-base-patch16-224 --captioned-photos data/flickr8k \
    --extra-captions data/coco/annotations/captions_val2017.json --epochs 0 \
    --feature-cache runs/features --output runs/first-reward

# Let the captioner game that reward, with no KL penalty, and collect what it then writes.
[ -f runs/gamed/model.safetensors ] || accelerate launch recipes/ppo_blip.py --model_name_or_path runs/sft \
    --reward_name_or_path runs/first-reward --dataset_name data/flickr8k --beta 0 --learning_rate 4e-5 \
    --temperature 1 --detail_weight 0 --repetition_weight 0 --max_steps 50 --eval_photos 16 \
    --feature_cache runs/features --output_dir runs/gamed
[ -f runs/exploits.jsonl ] || python recipes/sample_blip.py --model_name_or_path runs/gamed \
    --dataset_name data/flickr8k --output runs/exploits.jsonl

credit="recipes/packaged_reward.sh runs this command and the stages before it. The ratings are the crowd judgements of \
Flickr8k (Hodosh, Young and Hockenmaier, 2013). The vocabulary and the form critic also learned from the captions of \
COCO val2017 (Chen et al., 2015; CC BY 4.0). The hard negatives are synthetic."
vqar-reward train --ratings data/flickr8k --model runs/first-reward --captioned-photos data/flickr8k \
    --exploits runs/exploits.jsonl --feature-cache runs/features --output runs/reward --credit "$credit"
