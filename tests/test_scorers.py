"""The scorer interface, on a scorer that supplies the least that it may, and on cosine."""

import json
import logging

import numpy as np
import pytest
import tiny
from scipy.special import expit
from test_ppo import logged, trainer_for

from vqar_reward import InputError, Scorer, VQARReward, evaluate, load_reward
from vqar_reward.data.images import Photo
from vqar_reward.evaluation import baseline
from vqar_reward.scorers.scorer import Calibration
from vqar_trainers import RewardMonitor

PHOTO = tiny.picture(0)


class Capitals(Scorer):
    fingerprint, calibration = "capitals", Calibration(scale=2.0, bias=-1.0)

    def raw_logits(self, photos, captions, progress):
        return np.array([sum(map(str.isupper, caption)) for caption in captions], dtype=float)


@pytest.fixture
def packaged(monkeypatch, reward_folder):
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED", reward_folder)


def test_a_scorer_sees_unaltered_text_and_inherits_the_rest():
    scorer, captions = Capitals(), ["a dog", "A DOG", "A dog"]
    np.testing.assert_allclose(scorer.score(PHOTO, captions), expit([-1, 7, 1]))
    assert [row["index"] for row in scorer.rank(PHOTO, captions)] == [1, 2, 0]
    assert scorer.rerank(PHOTO, captions)[0]["caption"] == "A DOG"
    assert scorer.as_trl_reward()(completions=captions, image=[PHOTO] * 3) == [-1, 7, 1]


def test_a_missing_ability_is_named():
    with pytest.raises(InputError, match="with an uncertainty, and scorer has none"):
        Capitals().as_trl_reward(pessimism=1)


@pytest.mark.usefixtures("no_run_report")
def test_the_monitor_watches_any_scorer(other_ratings, tmp_path):
    trainer = trainer_for(tmp_path, max_steps=1)
    RewardMonitor(Capitals(), other_ratings, [PHOTO]).attach(trainer)
    trainer.train()
    assert logged(trainer, "eval_reward") == [-1, -1] and not logged(trainer, "eval_drift")


@pytest.mark.usefixtures("packaged")
def test_cosine_is_the_backbones_on_the_scale_of_the_ratings(reward, command, other_ratings, tmp_path):
    scale, bias = reward.config.cosine_calibration
    tiny.picture(0).save(tmp_path / "0.png")
    plain = (reward.backbone.photos([Photo(PHOTO)]) @ reward.backbone.texts(["a dog"]).T).item()
    assert load_reward("cosine", dtype="float32").logits(PHOTO, "A dog.") == pytest.approx(scale * plain + bias)
    printed = command("score", "--image", tmp_path / "0.png", "--caption", "A dog.", "--model", "cosine").stdout
    assert float(printed) == pytest.approx(expit(scale * plain + bias), abs=1e-5)

    assert not command(
        "evaluate", "--ratings", other_ratings, "--model", "cosine", "--output", tmp_path / "e"
    ).exit_code
    figures = json.loads((tmp_path / "e" / "metrics.json").read_text())
    assert figures["spearman"] == figures["ratings"]["spearman"]["cosine"]["value"] > 0.3
    refused = command("calibrate", "--ratings", other_ratings, "--model", "cosine", "--output", tmp_path / "new")
    assert "cosine has no weights" in refused.stderr


@pytest.mark.usefixtures("packaged")
def test_evaluate_puts_the_packaged_cosine_beside_a_scorer_that_has_none(reward, other_ratings, tmp_path, monkeypatch):
    class NoCats(Capitals):
        def raw_logits(self, photos, captions, progress):
            return np.array([float("cat" not in caption) for caption in captions])

    monkeypatch.setattr(baseline, "_packaged_cosine", baseline._packaged_cosine.__wrapped__)
    rho = evaluate(NoCats(), other_ratings, tmp_path / "out")["ratings"]["spearman"]
    usual = evaluate(reward, other_ratings, perturbed=0)["ratings"]["spearman"]
    assert rho["reward"].value > 0.2 and rho["cosine"].value == pytest.approx(usual["cosine"].value, abs=0.02)
    assert "Cosine" in (tmp_path / "out" / "report.html").read_text()


def test_a_folder_wins_over_a_name(reward, tmp_path, monkeypatch):
    reward.save_pretrained(tmp_path / "cosine")
    monkeypatch.chdir(tmp_path)
    assert isinstance(load_reward("cosine"), VQARReward)


def test_no_logging_filter_is_left_behind(reward):
    reward.score(PHOTO, "a dog")
    assert logging.getLogger("transformers.configuration_utils").filters == []
