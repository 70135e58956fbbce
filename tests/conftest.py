import json
import os
import random
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import settings
from safetensors.torch import save_file
from selenium import webdriver
from threadpoolctl import threadpool_limits
from typer.testing import CliRunner

from vqar_reward import ClaimVerifier, Settings, Verdict, VQARReward, build, load_corpus, load_grades, train_grade
from vqar_reward.cli import app
from vqar_reward.data.images import Photo
from vqar_reward.fitting.fit_grade import fit_to_labels
from vqar_reward.fitting.stages import fit
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.reward.config import VQARConfig
from vqar_reward.reward.grade import Grade
from vqar_reward.reward.judged import JudgedReward, packaged_parts
from vqar_reward.scorers.second_siglip import SECOND_SIGLIP, SecondSiglip
from vqar_reward.stats import intervals
from vqar_trainers import ppo

FILLER = "There is a photo."

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core, and so have the programs that it starts.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 20)


@pytest.fixture
def no_run_report(monkeypatch):
    """Drawing its curves takes longer than a tiny run does."""
    monkeypatch.setattr("vqar_trainers.monitor.callback.write_run_report", lambda *_: None)


class IndifferentJudge:
    def logits(self, photos, captions):
        return np.ones(len(captions))

    def specificity(self, photos, rows, captions):
        return [1.0] * len(captions)


@pytest.fixture(autouse=True, scope="session")
def no_default_judge():
    """It would be downloaded."""

    def judge(name, *others):
        return IndifferentJudge() if name == SECOND_SIGLIP else SecondSiglip(name, *others)

    with mock.patch("vqar_trainers.monitor.callback.SecondSiglip", judge):
        yield


@pytest.fixture(autouse=True, scope="session")
def small_form_critic():
    with mock.patch("vqar_reward.fitting.stages.VQARConfig", partial(VQARConfig, form_size=48)):
        yield


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return tiny.save(tiny.siglip, tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def blip_folder(tmp_path_factory):
    return tiny.save(tiny.blip, tmp_path_factory.mktemp("blip"))


def rated_photos(folder, backbone, seeds):
    """Photos and `ratings.csv`. The toy raters follow the tiny backbone's cosine, and also dislike cats."""
    captions = list(dict.fromkeys(map(tiny.sentence, range(30))))
    for seed in seeds:
        tiny.picture(seed).save(folder / f"{seed}.png")
    encoders = Backbone(str(backbone), None, torch.device("cpu"), torch.float32)
    cosines = (encoders.photos([Photo(folder / f"{seed}.png") for seed in seeds]) @ encoders.texts(captions).T).numpy()
    logits = 2 * (cosines - cosines.mean()) / cosines.std() - [3 * ("cat" in caption) for caption in captions]
    yes = np.random.default_rng(0).binomial(5, 1 / (1 + np.exp(-logits)))
    rows = [
        {"image": f"{seed}.png", "caption": caption, "yes": count, "no": 5 - count}
        for seed, counts in zip(seeds, yes, strict=True)
        for caption, count in zip(captions, counts, strict=True)
    ]
    pd.DataFrame(rows).to_csv(folder / "ratings.csv", index=False)
    return folder / "ratings.csv"


@pytest.fixture(scope="session")
def ratings(tmp_path_factory, backbone):
    """What `reward` is trained on."""
    return rated_photos(tmp_path_factory.mktemp("rated"), backbone, range(60))


@pytest.fixture(scope="session")
def other_ratings(tmp_path_factory, backbone):
    return rated_photos(tmp_path_factory.mktemp("others"), backbone, range(100, 140))


@pytest.fixture(scope="session")
def quick():
    return Settings(members=2, hidden_size=8, form_steps=150, epochs=2, negatives=50, learning_rate=3e-3)


@pytest.fixture(scope="session")
def reward_folder(tmp_path_factory, backbone, ratings, quick):
    corpus, folder = load_corpus(ratings), tmp_path_factory.mktemp("reward")
    fit(build(corpus, str(backbone), quick, device="cpu", dtype="float32"), corpus, quick).save_pretrained(folder)
    return folder


@pytest.fixture
def reward(reward_folder):
    return VQARReward.from_pretrained(reward_folder, device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def verifier_folder(tmp_path_factory):
    return tiny.save(tiny.smolvlm, tmp_path_factory.mktemp("verifier"))


@pytest.fixture(scope="session")
def strict_folder(tmp_path_factory, reward_folder, verifier_folder, ratings):
    settings = Settings(verifier=str(verifier_folder), verifier_photos=24, freeze_heads=True)
    base, folder = (
        VQARReward.from_pretrained(reward_folder, device="cpu", dtype="float32"),
        tmp_path_factory.mktemp("strict"),
    )
    fit(base, load_corpus(ratings), settings).save_pretrained(folder)
    return folder


@pytest.fixture
def strict(strict_folder):
    return VQARReward.from_pretrained(strict_folder, device="cpu", dtype="float32")


def labelled(seed, image):
    shown, absent = tiny.shown_and_absent(seed)
    facts = {f"A {shown} runs.": (2, 0), "A green dog.": (2, 0), f"A {absent} sits.": (0, 2), FILLER: (0, 0)}
    rng = random.Random(seed)
    for sentences in (rng.sample(list(facts), rng.randint(1, 3)) for _ in range(8)):
        true, false = np.sum([facts[text] for text in sentences], 0).tolist()
        caption = " ".join(sentences)
        filler = 4 * (FILLER in sentences) / len(caption.split())
        labels = {"true_facts": true, "false_facts": false, "filler": filler, "grade": 5 + true - false - 2 * filler}
        yield {"image": image, "caption": caption, **labels}
    yield {"image": image, "caption": f"A {shown} runs. {FILLER}", "before": f"A {shown} runs.", "added": "filler"}


@pytest.fixture(scope="session")
def labels_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graded")
    rows = [row for seed in range(400, 470) for row in labelled(seed, tiny.save_scene(seed, folder))]
    (folder / "grades.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "grades.jsonl"


@pytest.fixture(scope="session")
def graded_folder(tmp_path_factory, labels_file, strict_folder):
    folder = tmp_path_factory.mktemp("with-grade")
    strict = VQARReward.from_pretrained(strict_folder, dtype="float32")
    with mock.patch("vqar_reward.reward.checkpoint.PACKAGED_STRICT", strict_folder):  # It is compared with that.
        train_grade(load_grades(labels_file), strict).save_pretrained(folder)
    return folder


class ToyJudge(ClaimVerifier):
    """It knows which animal a scene lacks."""

    fingerprint = "toy"

    def verify(self, photos, claims, progress=False):
        absent = [tiny.shown_and_absent(int(np.mean(photo.open()) > 128))[1] for photo in photos]
        return [
            [Verdict(claim, -7.0 if animal in claim.text else 7.0) for claim in caption_claims]
            for animal, caption_claims in zip(absent, claims, strict=True)
        ]

    def raw_logits(self, photos, captions, progress):
        raise NotImplementedError


@pytest.fixture(scope="session")
def judged_parts_folder(tmp_path_factory, reward_folder, labels_file):
    folder = tmp_path_factory.mktemp("judged")
    parts = VQARReward.from_pretrained(reward_folder, dtype="float32")
    parts.config.update({"has_grade": True, "trained_photos": []})
    parts.grade = Grade(parts.config)
    fit_to_labels(JudgedReward(ToyJudge(), "toy", parts), load_grades(labels_file))
    parts.save_pretrained(folder)
    save_file(parts.grade.state_dict(), folder / "grade.safetensors")
    return folder


@pytest.fixture
def tiny_judged_grade(monkeypatch, judged_parts_folder):
    """The packaged one would download its backbone."""
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED", judged_parts_folder)
    monkeypatch.setattr("vqar_reward.reward.judged.JUDGED_GRADE", judged_parts_folder / "grade.safetensors")
    return packaged_parts


@pytest.fixture
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This needs chromium and chromedriver.")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in "headless disable-gpu disable-background-networking disable-component-update".split():
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": {"width": 390, "height": 700}})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def photo_folder(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for seed in range(200, 212):
        tiny.picture(seed).save(folder / f"{seed}.png")
        (folder / f"{seed}.txt").write_text(tiny.sentence(seed))
    return folder


@pytest.fixture
def command(tmp_path):
    """Run `vqar-reward` in this process."""

    def run(*words):
        flags = ["--dtype", "float32", "--feature-cache", tmp_path / "features"]
        return CliRunner().invoke(app, list(map(str, [*words, *flags])), catch_exceptions=False)

    return run


@pytest.fixture(scope="session")
def flickr8k():
    folder = Path(os.environ.get("FLICKR8K", Path(__file__).parents[1] / "data" / "flickr8k"))
    if not folder.is_dir():
        pytest.skip("Flickr8k is not in data/flickr8k or $FLICKR8K.")
    return folder


def flags(**settings):
    return [word for name, value in settings.items() if value is not None for word in (f"--{name}", str(value))]


@pytest.fixture
def run_settings(tmp_path, blip_folder, reward_folder, photo_folder):
    return {
        "model_name_or_path": blip_folder,
        "reward_name_or_path": reward_folder,
        "dataset_name": photo_folder,
        "output_dir": tmp_path / "run",
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "num_generations": 3,
        "max_completion_length": 6,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "eval_steps": 2,
        "use_cpu": True,
        "dataloader_num_workers": 0,
    }


@pytest.fixture
def run_with_report(run_settings):
    def run(**changes):
        ppo.main(flags(**run_settings | changes))
        return (run_settings | changes)["output_dir"]

    return run


@pytest.fixture
def run(run_with_report, no_run_report):
    return run_with_report
