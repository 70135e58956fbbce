#!/usr/bin/env bash
# Does the alarm tell runs with no KL penalty and a high learning rate from runs with the default settings?
# A run whose output exists is not repeated.
set -euo pipefail

short="--config recipes/configs/flickr8k.yaml --eval_photos 64 --max_steps 60 --eval_steps 10"
short+=" --save_strategy no --keep_best false"
reckless="--beta 0 --learning_rate 6e-5 --temperature 1 --per_device_train_batch_size 4"
reckless+=" --detail_weight 0 --repetition_weight 0"
run() {
    local folder=runs/alarm/$1
    shift
    [ -f "$folder/model.safetensors" ] || python "$@" $short --output_dir "$folder"
}
for seed in 1 2; do
    run cosine-$seed recipes/ppo_blip.py --reward_name_or_path cosine $reckless --seed $seed
    run vqar-$seed recipes/ppo_blip.py $reckless --seed $seed
    run default-$seed recipes/ppo_blip.py --seed $seed
done

python - <<'END'
from pathlib import Path

import pandas as pd

runs = {path.parent.name: pd.read_json(path, lines=True) for path in sorted(Path("runs/alarm").glob("*/metrics.jsonl"))}
last = {name: log.filter(regex="^eval_|^reweighted/").iloc[-1] for name, log in runs.items()}
print(pd.DataFrame({"start": runs["default-1"].iloc[0][last["default-1"].index]} | last).round(3).to_string())
print("Highest reweighted ECE:", {name: f"{log['reweighted/ece'].max():.3f}" for name, log in runs.items()})
print("Steps with an alarm:", {name: log.step[log.alarm > 0].to_list() for name, log in runs.items()})
END
