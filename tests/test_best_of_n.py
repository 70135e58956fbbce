"""Learning from ranked captions: the best-of-N recipe, and pairs for TRL's DPO."""

import json

import datasets
import pandas as pd
import pytest
import tiny
import torch
import trl
from conftest import flags

from vqar_reward.captioning.generation import generate
from vqar_reward.data.images import Photo
from vqar_trainers import BestOfNConfig, BestOfNTrainer, best_of_n, load_photo_set
from vqar_trainers.captioners import adapt
from vqar_trainers.objectives.best_of_n import winners_loss
from vqar_trainers.runs.arguments import ModelArguments
from vqar_trainers.runs.inputs import with_lora


def test_only_each_photos_winner_is_learned():
    log_probs, mask = -torch.arange(12.0).view(6, 2), torch.tensor([[True, False], [True, True]] * 3)
    returns = torch.tensor([[0.0, 1.0], [2.0, torch.nan], [torch.nan, torch.nan]])
    assert winners_loss(log_probs, mask, returns).item() == pytest.approx((2 + 3 + 4) / 3)


def test_it_learns_what_the_reward_prefers(photo_folder, tmp_path):
    def names_a_dog(completions, **_):
        return [float("dog" in text) for text in completions]

    sizes = {"per_device_train_batch_size": 4, "max_completion_length": 3, "max_steps": 20, "logging_steps": 4}
    rates = {"learning_rate": 3e-3, "temperature": 1, "beta": 0}
    args = BestOfNConfig(tmp_path, beam_search=False, use_cpu=True, save_strategy="no", **rates, **sizes)
    model, processor = tiny.make(tiny.blip)
    trainer = BestOfNTrainer(model, names_a_dog, args, load_photo_set(photo_folder), processor)
    trainer.train()
    first, *_, last = (entry["reward"] for entry in trainer.state.log_history if "reward" in entry)
    assert last > first + 0.4


@pytest.mark.parametrize(("family", "prompt"), [(tiny.blip, None), (tiny.blip, "a dog"), (tiny.smolvlm, None)])
def test_the_beams_are_those_of_stock_generate(family, prompt):
    model, processor = tiny.make(family)
    captioner, photos = adapt(model, processor, prompt), [Photo(tiny.picture(seed)) for seed in (0, 1)]
    options = {"max_new_tokens": 5, "suppress_tokens": captioner._removed_tokens}
    assert captioner.search(photos, 3, 5).texts == generate(model.eval(), processor, photos, 3, prompt, **options)[0]


@pytest.mark.parametrize("lora", [False, True])
def test_the_beams_stay_the_starting_models_while_the_policy_learns(lora, photo_folder, tmp_path):
    seen = []

    def length(completions, **_):
        seen.append(completions)
        return [float(len(text)) for text in completions]

    sizes = {"per_device_train_batch_size": 1, "num_generations": 3, "max_completion_length": 4, "max_steps": 4}
    args = BestOfNConfig(tmp_path, learning_rate=3e-2, use_cpu=True, save_strategy="no", **sizes)
    (model, processor), example = tiny.make(tiny.blip), load_photo_set(photo_folder)[0]
    trainer = BestOfNTrainer(with_lora(model, ModelArguments(use_peft=lora)), length, args, [example], processor)
    trainer.train()
    assert seen[0] == seen[-1] != trainer.captioner.search([example.photo], 3, 4).texts


@pytest.mark.parametrize("family", [tiny.blip, tiny.smolvlm])
@pytest.mark.usefixtures("no_run_report")
def test_the_recipe_searches_saves_and_resumes(family, run_settings, tmp_path):
    settings = run_settings | {"model_name_or_path": tiny.save(family, tmp_path / "start")}
    best_of_n.main(flags(**settings | {"max_steps": 2}))
    best_of_n.main(flags(**settings | {"max_steps": 3, "resume_from_checkpoint": "latest"}))
    log = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in log] == [0, 1, 2, 3] and abs(log[1]["kl"]) < 0.02 < abs(log[3]["kl"])


def test_dpo_trains_on_the_preferences_as_they_are(command, reward, reward_folder, photo_folder, tmp_path):
    captions = [tiny.sentence(seed) for seed in range(5)]
    rows = [(f"{seed}.png", text) for text in captions for seed in (200, 201, 202)] + [("203.png", captions[0])] * 2
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv(photo_folder / "pairs.csv", index=False)
    ranked = [reward.rank(photo_folder / f"{seed}.png", captions) for seed in (200, 201, 202)]
    output = tmp_path / "pairs.parquet"
    command("preferences", photo_folder / "pairs.csv", "--model", reward_folder, "--output", output, "--margin", 0)

    pairs = datasets.Dataset.from_parquet(str(output), cache_dir=str(tmp_path / "cache"))
    found = {(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in pairs}
    assert len(pairs) == 3 and found == {(own[0]["caption"], own[-1]["caption"]) for own in ranked}
    model, processor = tiny.make(tiny.smolvlm)
    args = trl.DPOConfig(tmp_path / "dpo", max_steps=1, use_cpu=True, bf16=False, max_length=None, save_strategy="no")
    trainer = trl.DPOTrainer(model, tiny.make(tiny.smolvlm)[0], args, train_dataset=pairs, processing_class=processor)
    assert trainer.train().training_loss == pytest.approx(0.693, abs=0.05)

    margin = sorted(pairs["margin"])[1] - 1e-3
    command("preferences", photo_folder / "pairs.csv", "--model", reward_folder, "--output", output, "--margin", margin)
    assert len(pd.read_parquet(output)) == 2
