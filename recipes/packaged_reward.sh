#!/usr/bin/env bash
# Make the packaged rewards again, in runs/packaged and its subfolders, from the downloads in benchmarks/README.md.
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

# The heads.
[ -f runs/heads/model.safetensors ] || vqar-reward train --ratings data/flickr8k --model runs/first-reward \
    --captioned-photos data/flickr8k --exploits runs/exploits.jsonl --feature-cache runs/features --output runs/heads

credit="recipes/packaged_reward.sh runs this command and the stages before it. The ratings are the crowd judgements of \
Flickr8k (Hodosh, Young and Hockenmaier, 2013). The vocabulary and the form critic also learned from the captions of \
COCO val2017 (Chen et al., 2015; CC BY 4.0). The form critic, and the strict reward's probes, learned from the training \
rows of SNLI (Bowman et al., 2015; CC BY-SA 4.0), which people labelled, with the corrections of e-SNLI-VE (Kayser et \
al., 2021) and edits by Kaushik et al. (2020) and Glockner et al. (2018). The hard negatives, false details and junk \
words are synthetic."
about_claims="The labelled claims are those of SmolVLM-256M, BLIP-large and BLIP-2 about photos of COCO val2017 (Lin et \
al., 2014). A large vision model labelled all of them, and no person has checked its labels."
shared=(--ratings data/flickr8k --captioned-photos data/flickr8k --freeze-heads
    --statements data/flickr8k_labels/snli.jsonl --statement-images data/flickr8k/Flicker8k_Dataset
    --feature-cache runs/features)

# The fast reward: those heads, with a form critic that has trained twice more, on more kinds of text.
form=(--extra-captions data/coco/annotations/captions_val2017.json --credit "$credit")
[ -f runs/form/model.safetensors ] || vqar-reward train "${shared[@]}" "${form[@]}" --model runs/heads \
    --form-steps 2000 --output runs/form
[ -f runs/fast/model.safetensors ] || vqar-reward train "${shared[@]}" "${form[@]}" --model runs/form \
    --form-steps 1500 --output runs/fast

# The strict reward: the same, with a verifier.
claims=(--claims benchmarks/labels/claims.jsonl)
[ ! -f data/coco_labels/claims.jsonl ] || claims=(--claims data/coco_labels/claims.jsonl "${claims[@]}")
[ -f runs/strict/model.safetensors ] || vqar-reward train "${shared[@]}" --model runs/fast --pretraining-photos 4000 \
    --verifier HuggingFaceTB/SmolVLM-500M-Instruct "${claims[@]}" --claim-images data/coco/val2017 \
    --credit "$credit $about_claims" --output runs/strict

# Both scores learn from people's ratings of generated captions, in those studies whose licence allows it.
[ -f runs/strict-studied/model.safetensors ] || python - <<'END'
from pathlib import Path

from vqar_reward import Settings, VQARReward, load_corpus
from vqar_reward.data.studies import load_studies
from vqar_reward.fitting.stages import with_studies

studies = load_studies(Path("data/rated_generated/ratings.jsonl"), Path("data/rated_generated"))
studies = studies[studies.set.isin(["composite", "error_analysis", "polaris", "tanti"])]
snli = {"statements": "data/flickr8k_labels/snli.jsonl", "statement_images": "data/flickr8k/Flicker8k_Dataset"}
corpus = load_corpus("data/flickr8k", captioned_photos="data/flickr8k", pretraining_photos=4000, **snli)
for name in ("fast", "strict"):
    base = VQARReward.from_pretrained(f"runs/{name}", feature_cache="runs/features")
    reward = with_studies(base, corpus, studies, Settings(verifier_photos=96))
    reward.config.provenance["studies"]["credit"] = (
        "They are by Aditya et al. (2015), Wada et al. (2024), github.com/evanmiltenburg/ErrorAnalysis and "
        "github.com/mtanti/mtanti-phd."
    )
    reward.save_pretrained(f"runs/{name}-studied")
END

# Both get their grade. The strict reward is then packaged without the tensors that the two share.
about_grades="The graded captions are those of BLIP-large and SmolVLM-256M about photos of COCO val2017 (Lin et al., \
2014). A large vision model graded all of them, and no person has checked its labels."
grades=()
for file in benchmarks/labels/grades/train-*.jsonl; do grades+=(--grades "$file"); done
grades+=(--grade-images data/coco/val2017 --feature-cache runs/features --credit "$about_grades")
[ -f runs/packaged/model.safetensors ] || vqar-reward train "${grades[@]}" --model runs/fast-studied --output runs/packaged
[ -f runs/strict-graded/model.safetensors ] || vqar-reward train "${grades[@]}" --model runs/strict-studied \
    --output runs/strict-graded
python - <<'END'
from pathlib import Path

from vqar_reward import VQARReward
from vqar_reward.reward.checkpoint import save_as_addition

save_as_addition(VQARReward.from_pretrained("runs/strict-graded"), Path("runs/packaged/strict"))
END

# The weights for unpadded text, which depend on the backbone alone.
tower=runs/packaged/unpadded/text_tower.safetensors
[ -f "$tower" ] || python benchmarks/unpadded.py data "$tower"

# The lines for other languages, and the grade for judges.
[ -f runs/packaged/judged/grade.safetensors ] || python recipes/packaged_additions.py runs/packaged data/coco/val2017
