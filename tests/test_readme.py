"""Every example in the README runs as written, with tiny models under the real names."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

from vqar_reward.cli import app

ROOT = Path(__file__).parents[1]


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, reward_folder, strict_folder, blip_folder, other_ratings, photo_folder):
    shutil.copytree(other_ratings.parent, tmp_path, dirs_exist_ok=True)
    shutil.copytree(blip_folder, tmp_path / "Salesforce" / "blip-image-captioning-large")
    for name in ("dog.jpg", "astronaut.png", "chelsea.png"):
        tiny.picture(0).save(tmp_path / name)
    (tmp_path / "pairs.csv").write_text("image,caption\ndog.jpg,a dog\ndog.jpg,a cat\n")
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED", reward_folder)
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED_STRICT", strict_folder)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda name: tmp_path / "features")
    monkeypatch.chdir(tmp_path)


def test_the_python_examples(capsys):
    names = {}
    for example in examples("python"):
        exec(example, names)
    scores, aspects, pruned, caption = capsys.readouterr().out.splitlines()
    reward, captions = names["reward"], names["captions"]
    assert scores == str(reward.score("astronaut.png", captions).round(2))
    assert aspects.startswith(str(reward.grades("astronaut.png", captions).round(1))) and pruned.startswith("['")
    (choice,) = reward.best_captions(names["captioner"], names["processor"], ["chelsea.png"])
    assert caption == max(choice["candidates"], key=lambda candidate: candidate["grade"])["caption"]


def test_the_commands(monkeypatch, tmp_path):
    commands = [part for block in examples("bash") for line in block.splitlines() for part in line.split(" && ")]
    for program, *words in map(shlex.split, commands):
        if program == "vqar-reward":
            assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
        elif program == "accelerate":
            monkeypatch.setattr(sys, "argv", words[1:])
            runpy.run_path(str(ROOT / words[1]), run_name="__main__")
        else:
            assert program in ("pip", "pytest")  # .ci/run runs these.
    written = "runs/demo/report.html gallery.html kept.csv pruned.csv my-reward/config.json runs/ppo/README.md"
    assert [name for name in written.split() if not (tmp_path / name).exists()] == []


def test_the_reranking_recipe_captions_a_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", "rerank_blip.py --dataset_name photos --output captions.jsonl".split())
    runpy.run_path(str(ROOT / "recipes" / "rerank_blip.py"), run_name="__main__")
    assert len((tmp_path / "captions.jsonl").read_text().splitlines()) == 12
