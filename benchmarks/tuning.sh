#!/usr/bin/env bash
# Tune BLIP-large and SmolVLM-256M on the tally and on two controls, and put their captions of test photos on sheets
# for blind labelling. It reads data/coco, and a stage whose output exists is not repeated.
set -euo pipefail

blip=Salesforce/blip-image-captioning-large
smol=HuggingFaceTB/SmolVLM-256M-Instruct
prompt="Describe this image in detail."

tune() {  # NAME FLAG...
    [ -f "runs/$1/README.md" ] || accelerate launch recipes/ppo_blip.py "${@:2}" --dataset_name runs/coco/tune.jsonl \
        --eval_photos 16 --keep_best false --save_strategy no --feature_cache runs/features --output_dir "runs/$1"
}
caption() {  # NAME CAPTIONER FLAG...
    local output="runs/captions/$1.jsonl"
    [ -f "$output" ] || python benchmarks/captioners.py runs/coco/test.jsonl "$2" "$output" "${@:3}"
}
describe() {
    caption "$@" --prompt "$prompt" --tokens 96
}
sheets() {  # NAME PHOTOS-ON-A-SHEET CAPTIONS...
    [ -d "runs/sheets/$1" ] || python benchmarks/labelling.py sheets "runs/sheets/$1" "${@:3}" \
        --images data/coco/val2017 --photos "$2"
}

[ -f runs/coco/tune.jsonl ] || python benchmarks/coco_splits.py data/coco runs/coco

tune blip-tally --config recipes/configs/blip_large.yaml
tune smol-tally --config recipes/configs/paragraphs.yaml
# A control gets the same photos, samples and steps, with the recipe's usual bonus for detail.
for reward in cosine fast; do
    tune "blip-$reward" --reward_name_or_path "$reward" --model_name_or_path "$blip" --max_steps 64 --eval_steps 64
    tune "smol-$reward" --reward_name_or_path "$reward" --model_name_or_path "$smol" --prompt "$prompt" --use_peft \
        --max_completion_length 96 --per_device_train_batch_size 4 --num_generations 6 --num_iterations 1 \
        --learning_rate 5e-4 --beta 0.01 --max_steps 24 --eval_steps 24
done

# The verifier learns from labels of what smol-tally wrote about its own tuning photos, and the same run is made again.
[ -d runs/refit ] || vqar-reward train --claims benchmarks/labels/refit.jsonl --images data/coco/val2017 --output runs/refit
tune smol-refit --config recipes/configs/paragraphs.yaml --reward_name_or_path runs/refit

# BLIP's settings were chosen on the first 128 test photos, so those are left out.
caption blip-start "$blip" --skip 128
describe smol-start "$smol"
for reward in tally cosine fast; do
    caption "blip-$reward" "runs/blip-$reward" --skip 128
    describe "smol-$reward" "runs/smol-$reward"
done
describe smol-refit runs/smol-refit
# When by_sentence stops was settled on the first 100 test photos, so those are left out.
describe sentence-greedy "$smol" --skip 100 --first 80
for reward in strict cosine; do
    describe "sentence-$reward" "$smol" --skip 100 --first 80 --rerank "$reward" --by-sentence
done

sheets blip 25 runs/captions/blip-*.jsonl
sheets paragraphs 13 runs/captions/smol-*.jsonl
sheets sentences 13 runs/captions/sentence-*.jsonl
