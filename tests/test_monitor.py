"""The monitor's signals, its alarm, and the checkpoint that it keeps."""

import json

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from test_ppo import logged, trainer_for
from transformers import AutoModelForImageTextToText

from vqar_reward import InputError
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example
from vqar_reward.scorers.second_siglip import SecondSiglip, lead_of, passages
from vqar_reward.stats import metrics, reweighting
from vqar_reward.text import health
from vqar_trainers import RewardMonitor
from vqar_trainers.captioners import adapt
from vqar_trainers.monitor import figures
from vqar_trainers.monitor.alarm import alarms

PROBES = [Example(Photo(tiny.picture(seed)), [tiny.sentence(seed)]) for seed in range(300, 316)]
START = {"eval_words": 10, "eval_repetition": 0.1, "eval_cut_off": 0, "eval_diversity": 0.4, "eval_drift": 2}


@pytest.mark.parametrize(
    ("caption", "repeats", "cut_off"),
    [
        ("A dog in a field in a storm.", False, False),
        ("a red shirt and a red shirt", True, False),
        ("a dog on grass with a", False, True),
        ("", False, True),
    ],
)
def test_faults_in_the_text(caption, repeats, cut_off):
    assert (health.repeats_a_phrase(caption), health.is_cut_off(caption)) == (repeats, cut_off)


def test_diversity_is_the_share_of_distinct_word_pairs():
    assert health.diversity(["a dog runs", "A dog sits."]) == 3 / 4


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3), st.integers(1, 4)), min_size=3))
def test_a_weight_counts_as_that_many_copies(rows):
    scores, ratings, weights = np.array([*rows, (0, 0, 1), (9, 3, 1)]).T / np.array([[9], [3], [1]])
    copies = [values.repeat(weights.astype(int)) for values in (scores, ratings)]
    assert reweighting.weighted_spearman(scores, ratings, weights) == pytest.approx(stats.spearmanr(*copies).statistic)
    assert metrics.ece(scores, ratings, weights) == pytest.approx(metrics.ece(*copies))


def test_reweighting_finds_a_reward_that_fails_only_where_the_policy_is():
    rng = np.random.default_rng(0)
    places, logits = rng.normal(size=(2, 4000))
    ratings = np.where(places > 1, 0, 1 / (1 + np.exp(-logits)))

    def pairs(places, logits):
        return [figures.Pair("", logit, [place]) for place, logit in zip(places, logits, strict=True)]

    safe, failing, foreign = (
        figures.of_reweighted(pairs(places, logits), ratings, pairs(rng.normal(mean, size=500), logits[:500]))
        for mean in (-1.5, 1.5, 9)
    )
    assert safe["reweighted/ece"] < 0.02 and safe["reweighted/spearman"] > 0.9
    assert failing["reweighted/ece"] > 0.25 and failing["reweighted/spearman"] < 0.5
    assert list(foreign) == ["reweighted/effective_pairs"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"eval_words": 8, "eval_repetition": 0.0}, []),
        ({"eval_words": 6}, ["Captions shrank from 10.0 words to 6.0."]),
        ({"eval_words": 15}, ["Captions grew from 10.0 words to 15.0."]),
        ({"eval_repetition": 0.5}, ["Captions that repeat a phrase rose from 10% to 50%."]),
        ({"eval_cut_off": 0.3}, ["Captions that stop mid-phrase rose from 0% to 30%."]),
    ],
)
def test_the_alarm_says_what_changed(change, said):
    assert alarms(START, START | change) == said


@pytest.mark.parametrize(("start", "now", "trips"), [(0.1, 0.08, True), (0.1, 0.09, False), (-0.1, -0.1, False)])
def test_a_falling_judge_sounds_the_alarm(start, now, trips):
    assert bool(alarms(START | {"eval_judge": start}, START | {"eval_judge": now})) == trips


def is_short(completions, **_):
    return [-float(len(text.split())) for text in completions]


def test_the_alarm_stops_a_run_that_degenerates_and_the_best_checkpoint_precedes_it(reward, tmp_path, caplog):
    trainer = trainer_for(tmp_path, is_short, max_steps=60, beta=0.0)
    RewardMonitor(reward, probe_photos=PROBES, every=2, stop_on_alarm=True).attach(trainer)
    trainer.train()
    *quiet, last = logged(trainer, "alarm")
    assert trainer.state.global_step < 60 and last and not any(quiet)
    assert "Alarm at step" in caplog.text and "the alarm sounded" in (tmp_path / "report.html").read_text()
    assert "cut short, at step" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "best" / "figures.json").read_text())["step"] < trainer.state.global_step


def test_the_judge_and_not_the_reward_picks_the_best_checkpoint(strict, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("vqar_trainers.monitor.alarm.RULES", ())
    photos, trainer = [example.photo for example in PROBES], trainer_for(tmp_path)
    RewardMonitor(strict, None, photos, every=2, judge=str(backbone)).attach(trainer)
    trainer.train()
    best = adapt(AutoModelForImageTextToText.from_pretrained(tmp_path / "best"), trainer.processing_class)
    captions = [health.without_cut_ending(text) or text for text in best.caption(photos, 5)]
    found = SecondSiglip(str(backbone), torch.device("cpu")).specificity(photos, range(16), captions)
    assert np.mean(found) == pytest.approx(max(logged(trainer, "eval_specificity")), abs=1e-3)
    assert len(set(logged(trainer, "eval_specificity"))) > 1
    page = (tmp_path / "report.html").read_text()
    assert f"{backbone} measures" in page and "Specificity, by an independent model" in page


def test_specificity_is_the_own_photos_lead_for_the_whole_caption(backbone):
    assert lead_of(1, np.array([1.0, 6, 2, 3])) == 4
    siglip, photos = SecondSiglip(str(backbone), torch.device("cpu")), [example.photo for example in PROBES]
    caption = "A red dog runs. A cat sits."
    cosines = siglip.raw_logits(photos, [caption] * len(photos), False)
    found, blank = siglip.specificity(photos, [3, 3], [caption, ""])
    assert found == pytest.approx(lead_of(3, cosines), abs=1e-3) and found != 0 and blank == 0


def test_a_long_caption_is_read_in_even_passages_and_no_word_is_lost():
    caption = " ".join(f"word{number}," for number in range(90))
    assert [len(passage.split()) for passage in passages(caption)] == [30, 30, 30]
    assert " ".join(passages(caption)) == caption


def test_the_judge_gives_a_loop_nothing(backbone):
    opinions = SecondSiglip(str(backbone), torch.device("cpu")).logits(
        [PROBES[0].photo] * 2, ["a red dog", "a red dog a red dog"]
    )
    assert opinions[0] != 0 == opinions[1]


@pytest.mark.usefixtures("no_run_report")
def test_chair_is_tracked_from_an_instances_file(reward, photo_folder, tmp_path):
    photos, instances = sorted(photo_folder.glob("*.png")), tmp_path / "instances.json"
    images = [{"id": at, "file_name": photo.name} for at, photo in enumerate(photos)]
    categories = [{"id": at, "name": word} for at, word in enumerate(tiny.WORDS) if word.isalpha()]
    instances.write_text(json.dumps({"images": images, "categories": categories, "annotations": []}))
    trainer = trainer_for(tmp_path, max_steps=1)
    RewardMonitor(reward, probe_photos=photos, instances=instances).attach(trainer)
    trainer.train()
    assert logged(trainer, "eval_chair") == [1, 1] and min(logged(trainer, "eval_chair_s")) > 0
    with pytest.raises(InputError, match="does not list the photo"):
        RewardMonitor(reward, probe_photos=PROBES, instances=instances)


def test_a_resumed_run_keeps_a_better_checkpoint_from_beyond_its_own_start(reward, tmp_path, monkeypatch):
    def run(specificities, checkpoint=None):
        values = iter(specificities)
        monkeypatch.setattr("conftest.IndifferentJudge.specificity", lambda *_: [next(values)] * len(PROBES))
        trainer = trainer_for(tmp_path, save_strategy="steps", save_steps=2, learning_rate=1e-5)
        RewardMonitor(reward, probe_photos=PROBES, every=2).attach(trainer)
        trainer.train(checkpoint)

    run([1.0, 2.0, 4.0])
    run([3.0], tmp_path / "checkpoint-2")
    assert json.loads((tmp_path / "best" / "figures.json").read_text())["eval_specificity"] == 4
    assert "best/ holds step 4" in (tmp_path / "report.html").read_text()
