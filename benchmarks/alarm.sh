#!/usr/bin/env bash
# Does the alarm tell runs with no KL penalty and a high learning rate from the sound runs of benchmarks/rl.sh?
# A run whose output exists is not repeated.
set -euo pipefail

for name in {cosine,fast}-{0,1}; do
    [ -f "runs/alarm/$name/model.safetensors" ] || python recipes/ppo_blip.py --model_name_or_path runs/small-blip \
        --dataset_name data/flickr8k --feature_cache runs/features --reward_name_or_path "${name%-*}" --seed "${name#*-}" \
        --beta 0 --learning_rate 6e-5 --temperature 1 --per_device_train_batch_size 4 --detail_weight 0 \
        --repetition_weight 0 --max_steps 30 --eval_steps 10 --save_strategy no --keep_best false \
        --output_dir "runs/alarm/$name"
done
python benchmarks/alarm.py runs/alarm/* runs/blip-{cosine,fast,ppo}
