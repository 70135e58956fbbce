"""Every example in the README and the walk-through runs as written, with tiny models under the real names."""

import re
import runpy
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
from typer.testing import CliRunner

from vqar_reward import load_reward
from vqar_reward.cli import app
from vqar_reward.data.store import Store

ROOT = Path(__file__).parents[1]


def examples(language, page="README.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_commands(page, monkeypatch):
    """Returns what they printed."""
    lines = "".join(examples("bash", page)).replace("\\\n", " ").replace(" && ", "\n").splitlines()
    printed = ""
    for program, *words in map(shlex.split, lines):
        if program == "vqar-reward":
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            printed += result.output
        elif "-m" in words:
            module, *flags = words[words.index("-m") + 1 :]
            import_module(module).main(flags)
        elif program == "accelerate":
            monkeypatch.setattr(sys, "argv", words[1:])
            runpy.run_path(str(ROOT / words[1]), run_name="__main__")
        else:
            assert program in ("pip", "pytest")  # .ci/run runs these.
    return printed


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
    run_commands("README.md", monkeypatch)
    written = "runs/tuned/report.html gallery.html kept.csv pruned.csv my-reward/config.json"
    assert [name for name in written.split() if not (tmp_path / name).exists()] == []


def rate_everything():
    """One rater prefers the tuned captioner, and then rejects the quarter of its captions that score lowest."""
    store = Store(Path("votes.sqlite" if Path("votes.sqlite").exists() else "choices.sqlite"))
    is_duel = store.study().task == "pairs"
    if not is_duel:
        sample = pd.read_json("sample/captions.jsonl", lines=True)
        photos = [Path("sample", name).resolve() for name in sample.image]
        scores = pd.Series(load_reward("my-reward").score(photos, sample.caption), photos)
        is_good = scores > scores.quantile(0.25)
    while ticket := store.turn("rater", 1).ticket:
        pair = store.ticket(ticket).pair
        if is_duel:
            store.vote(ticket, "caption" if "ppo" in pair.source else "rival")
        else:
            store.vote(ticket, "yes" if is_good[pair.image] else "no")


def test_the_walk_through(monkeypatch, tmp_path):
    for folder, seeds in {
        "photos": range(212, 224),
        "test-photos": range(600, 640),
        "new-photos": range(700, 748),
    }.items():
        Path(folder).mkdir(exist_ok=True)
        for seed in seeds:
            tiny.picture(seed).save(f"{folder}/{seed}.png")
    raters = SimpleNamespace(run=rate_everything)
    monkeypatch.setattr("vqar_reward.apps.rating.rating_server.make_server", lambda *_: raters)
    served = []
    monkeypatch.setattr("vqar_reward.apps.serving.reward_server.Server.__init__", lambda _, *args: served.extend(args))
    monkeypatch.setattr("vqar_reward.apps.serving.reward_server.Server.run", lambda *_: None)

    printed = run_commands("docs/walkthrough.md", monkeypatch)

    assert "The gate is set" in printed and served[0].gate().max_bad_share == 0.3
    assert "publish" in set(pd.read_csv("routed.csv").route) and Path("deployed/model.safetensors").exists()


def test_the_reranking_recipe_captions_a_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", "rerank_blip.py --dataset_name photos --output captions.jsonl".split())
    runpy.run_path(str(ROOT / "recipes" / "rerank_blip.py"), run_name="__main__")
    assert len((tmp_path / "captions.jsonl").read_text().splitlines()) == 12
