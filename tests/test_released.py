"""What was written against a release, or stored with it, keeps working.

Version 0.2.0 wrote `strict/` and `scores.json` in `released/`, 0.3.0 `tallies.json`, and 0.1.0 the rest.
Never write it again.
"""

import json
import re
import runpy
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import typer
from safetensors.torch import load_file, save_file

from vqar_reward import VQARReward, load_ratings
from vqar_reward.cli import app
from vqar_reward.data.store import Store
from vqar_trainers import ppo
from vqar_trainers.core.rollout import load_rollouts

RELEASED = Path(__file__).with_name("released")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def test_a_reward_scores_as_it_did():
    reward = VQARReward.from_pretrained(RELEASED / "reward", dtype="float32")
    found = reward.logits(tiny.picture(0), list(EXPECTED["logits"]))
    assert found == pytest.approx(list(EXPECTED["logits"].values()), abs=1e-4)


def test_votes_are_read_whole_and_rating_goes_on(tmp_path):
    votes = Path(shutil.copy(RELEASED / "votes.sqlite", tmp_path))
    rated = load_ratings(votes)[["image", "caption", "rating", "votes"]].to_numpy().tolist()
    assert rated == [[str(tmp_path / "0.png"), "a dog", 1, 2], [str(tmp_path / "0.png"), "a cat", 0.5, 2]]
    Store(votes).add([])  # `rate` starts so.
    assert Store(votes).turn("third", 3).caption == "a dog"


@pytest.mark.usefixtures("no_run_report")
def test_a_checkpoint_resumes_with_the_step_that_came_next(photo_folder, tmp_path):
    for caption in photo_folder.glob("*.txt"):
        caption.unlink()
    shutil.copytree(RELEASED / "checkpoint-1", tmp_path / "run" / "checkpoint-1")
    sources = f"--model_name_or_path {RELEASED / 'checkpoint-1'} --reward_name_or_path {RELEASED / 'reward'}"
    sizes = "--max_steps 2 --per_device_train_batch_size 2 --num_generations 3 --max_completion_length 6"
    folders = f"--dataset_name {photo_folder} --output_dir {tmp_path / 'run'} --resume_from_checkpoint latest"
    with pytest.raises(SystemExit):
        ppo.main(f"{sources} {sizes} {folders} --learning_rate 0.02 --bf16 false".split())
    ppo.main(f"{sources} {sizes} {folders} --learning_rate 0.01 --logging_steps 1 --bf16 false".split())
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    for name in ("reward", "loss", "clip_fraction"):
        assert last[name] == pytest.approx(EXPECTED["second_step"][name], abs=1e-3)


def test_every_name_is_still_there():
    programs = {f"vqar_trainers.{program}": ["main"] for program in ("ppo", "grpo", "sft", "candidates")}
    for module, names in (EXPECTED["names"] | programs).items():
        assert [name for name in names if not hasattr(import_module(module), name)] == []


@pytest.mark.parametrize(("name", "flags"), EXPECTED["commands"].items())
def test_every_command_keeps_its_flags(name, flags):
    options = typer.main.get_command(app).commands[name].params
    assert set(flags.split()) <= {flag for option in options for flag in option.opts + option.secondary_opts}


@pytest.mark.parametrize(("name", "flags"), EXPECTED["recipes"].items())
def test_every_recipe_keeps_its_flags(name, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(RELEASED.parents[1] / "recipes" / f"{name}.py"), run_name="__main__")
    assert set(flags.split()) <= set(re.findall(r"--\w+", capsys.readouterr().out))


@pytest.mark.parametrize("name", ["reward", "strict"])
@pytest.mark.parametrize("shift", [0, -5])  # The second brings captions to where they count as off topic.
def test_both_formats_score_short_and_long_captions_as_they_did_and_after_saving_again(name, shift, tmp_path):
    scores = json.loads((RELEASED / "scores.json").read_text())
    captions, expected = scores["captions"], scores[name][f"heads {shift:+}"]
    released = VQARReward.from_pretrained(RELEASED / name, dtype="float32")
    for head in released.heads:
        head.direct.bias.data += shift
    released.save_pretrained(tmp_path, include_backbone=True)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 4
    for reward in (released, VQARReward.from_pretrained(tmp_path, dtype="float32")):
        logits = [reward.logits(tiny.picture(seed), captions, form=form) for seed in (0, 1) for form in (True, False)]
        np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
        claims = [claim for own in reward.claims(tiny.picture(0), captions[:5]) for claim in own]
        np.testing.assert_allclose([[c["start"], c["end"], c["score"]] for c in claims], expected["claims"], atol=1e-4)


def test_a_reward_with_no_grade_chooses_by_its_logit_or_by_the_tally_that_it_had():
    stored, photo = json.loads((RELEASED / "tallies.json").read_text()), tiny.picture(0)
    fast, strict = (VQARReward.from_pretrained(RELEASED / name, dtype="float32") for name in ("reward", "strict"))
    captions = stored["captions"]
    np.testing.assert_array_equal(fast.aspects(photo, captions)["grade"], fast.logits(photo, captions))
    np.testing.assert_allclose(strict.aspects(photo, captions)["grade"], stored["usual"], atol=1e-4)
    np.testing.assert_allclose(strict.by_claims(2.5).logits(photo, captions), stored["cost of 2.5"], atol=1e-4)
    np.testing.assert_allclose(strict.by_claims().logits(photo, captions, form=False), stored["no form"], atol=1e-4)
    assert np.isnan(strict.aspects(photo, captions)["true_facts"]).all()


def test_a_rollout_that_holds_each_tokens_credit_keeps_its_whole_rewards(tmp_path):
    (released,) = (RELEASED / "checkpoint-1").glob("rollout-*")
    tensors = load_file(released)
    save_file(tensors | {"0.credits": tensors["0.mask"].float()}, tmp_path / released.name, {"format_version": "2"})
    (rollout,) = load_rollouts(tmp_path / released.name, torch.device("cpu"))
    assert rollout.rewards.equal(tensors["0.rewards"])
