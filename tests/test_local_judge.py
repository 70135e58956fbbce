"""A judge in this process, against each model's own `forward` on one question at a time."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from conftest import FILLER, ToyJudge

from vqar_reward import InputError, VQARReward, load_reward
from vqar_reward.captioning.prompts import captioner_inputs
from vqar_reward.claims.splitting import split_claims
from vqar_reward.frozen import chat_model
from vqar_reward.reward.judged import JudgedReward
from vqar_reward.scorers.questions import questions_about

pytestmark = pytest.mark.usefixtures("tiny_judged_grade")

PHOTOS = [tiny.picture(0), tiny.picture(1).resize((64, 64)), tiny.picture(2), tiny.picture(3).resize((20, 60))]
CAPTIONS = ["A dog runs. A red cat sits on the grass. It is blue.", "A man sits. A bird runs.", "A cat.", "A red dog."]
SPELLINGS = ["yes", "Yes", "no"]


def with_answers(family):
    with mock.patch.object(tiny, "WORDS", [*tiny.WORDS, *SPELLINGS]):
        return tiny.make(family)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """From memory, since Qwen's processors cannot be saved without torchvision."""

    def load(model, processor):
        model.config.save_pretrained(tmp_path)
        monkeypatch.setattr(chat_model, "load_captioner", lambda *_, **__: (model, processor))
        return load_reward(tmp_path, dtype="float32")

    return load


@pytest.fixture(scope="module")
def judge_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    for part in with_answers(tiny.smolvlm):
        part.save_pretrained(folder)
    return folder


def asked_singly(model, processor, photo, caption):
    tokens = processor.tokenizer.convert_tokens_to_ids(SPELLINGS)
    for question in questions_about(split_claims(caption)):
        with torch.no_grad():
            logits = model(**captioner_inputs(model, processor, [photo], question.text)).logits[0, -1]
        yes, capital_yes, no = logits.softmax(0)[tokens].tolist()
        yield (yes + capital_yes) / (yes + capital_yes + no)


def scores_of(judge, photos=PHOTOS, captions=CAPTIONS):
    return [claim["score"] for claims in judge.claims(photos, captions) for claim in claims]


@pytest.mark.parametrize("family", [tiny.smolvlm, tiny.llava_next, tiny.gemma3, *tiny.QWEN])
def test_each_photo_is_read_once_and_gives_the_answers_of_single_questions(family, load, monkeypatch):
    monkeypatch.setattr(chat_model, "_ROWS_AT_ONCE", 2)
    model, processor = with_answers(family)
    expected = [score for pair in zip(PHOTOS, CAPTIONS, strict=True) for score in asked_singly(model, processor, *pair)]
    judge = load(model, processor)
    with mock.patch.object(chat_model, "chat_inputs", wraps=chat_model.chat_inputs) as shown:
        assert scores_of(judge) == pytest.approx(expected, abs=1e-5) and np.std(expected) > 1e-3
    assert [len(call.args[1]) for call in shown.call_args_list] == [1, 1, 2]


def test_a_model_that_gets_the_photo_last_is_still_right(load, caplog):
    model, processor = with_answers(tiny.llava)
    processor.chat_template = "{{ messages[0].content[1].text }} <image> there is"
    expected = list(asked_singly(model, processor, PHOTOS[0], CAPTIONS[0]))
    assert scores_of(load(model, processor), PHOTOS[0], CAPTIONS[0]) == pytest.approx(expected, abs=1e-5)
    assert "again for each claim" in caplog.text


@pytest.mark.parametrize(
    "ending", ["{{ '<think>' if enable_thinking is not false else '<think></think>' }}", "<think>{{ '\\n' }}"]
)
def test_a_model_that_can_think_answers_at_once_and_no_claim_spells_a_control_token(ending, load):
    model, processor = with_answers(tiny.qwen3_vl)
    processor.chat_template += ending
    judge = load(model, processor)
    with mock.patch.object(chat_model, "chat_inputs", wraps=chat_model.chat_inputs) as shown:
        judge.score(PHOTOS[0], "A dog <image> runs <eos>.")
    (turn,) = shown.call_args.args[2]
    assert turn.rstrip().endswith("</think>") and turn.count("<image>") == 1 and "<eos>" not in turn


def test_a_model_that_cannot_judge_is_refused(blip_folder, verifier_folder, reward_folder):
    with pytest.raises(InputError, match="no chat model"):
        load_reward(blip_folder)
    with pytest.raises(InputError, match="no single tokens for yes and no"):
        load_reward(verifier_folder)
    with pytest.raises(InputError, match="Only a judge"):
        load_reward(reward_folder, load_in_4bit=True)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float32", "load_in_4bit": True}])
def test_lower_precision_gives_nearly_the_same_answers_under_another_fingerprint(judge_folder, options):
    exact, rounded = load_reward(judge_folder, dtype="float32"), load_reward(judge_folder, **options)
    assert 0 < np.abs(np.subtract(scores_of(exact), scores_of(rounded))).max() < 0.1
    assert exact.fingerprint != rounded.fingerprint


def test_a_judges_grade_pays_for_true_detail_and_charges_for_errors_and_filler(tiny_judged_grade):
    reward = JudgedReward(ToyJudge(), "toy", tiny_judged_grade())
    captions = ["A green dog.", *(f"A green dog. {more}" for more in ("A horse runs.", "A bird sits.", FILLER))]
    plain, detailed, false, padded = reward.as_trl_reward()(completions=captions, image=[tiny.scene(1)] * 4)
    assert detailed > plain > max(false, padded)
    assert reward.by_claims(2).grades(tiny.scene(1), captions[2]) < false


def test_it_scores_checks_and_prunes_from_the_command_line(command, judge_folder, photo_folder, tmp_path):
    for name, output in (("score", "scored.csv"), ("prune", "pruned.csv"), ("check", "checked")):
        assert command(name, photo_folder, "--model", judge_folder, "--output", tmp_path / output).exit_code == 0
    scored = pd.read_csv(tmp_path / "scored.csv")
    judge = load_reward(judge_folder, dtype="float32")
    photos = [photo_folder / name for name in scored.image]
    assert scored.score.to_list() == pytest.approx(judge.score(photos, scored.caption), abs=1e-4)
    false_claims = json.loads((tmp_path / "checked" / "metrics.json").read_text())["false_claims"]
    assert 0 < false_claims < 1


def test_it_is_the_reward_and_the_monitors_counter_in_rl(run, judge_folder):
    folder = run(reward_name_or_path=judge_folder, witness_name_or_path=judge_folder, max_steps=2)
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert np.isfinite(last["reward"] + last["eval_true_facts"])


def test_calibrating_keeps_its_order_and_fits_the_raters(command, judge_folder, other_ratings, tmp_path):
    judge = load_reward(judge_folder, dtype="float32")
    ratings = pd.read_csv(other_ratings).groupby("image").head(6)
    ratings["image"] = [other_ratings.parent / name for name in ratings.image]
    before = judge.score(ratings.image, ratings.caption)
    noise = np.random.default_rng(0).normal(0, before.std(), len(before))
    ratings = ratings[["image", "caption"]].assign(vote=(before + noise > np.quantile(before, 0.8)).astype(int))
    ratings.to_csv(tmp_path / "votes.csv", index=False)
    command("calibrate", "--ratings", tmp_path / "votes.csv", "--model", judge_folder, "--output", tmp_path / "mine")

    mine = load_reward(tmp_path / "mine", dtype="float32")
    after = mine.score(ratings.image, ratings.caption)
    assert after.mean() == pytest.approx(ratings.vote.mean(), abs=0.02) and abs(before.mean() - after.mean()) > 0.1
    assert (np.diff(after[before.argsort()]) > -1e-6).all() and mine.calibration.thresholds
    assert not mine.grade.weights.equal(judge.grade.weights)
    with pytest.raises(InputError, match="load_reward"):
        VQARReward.from_pretrained(tmp_path / "mine")


def test_a_reward_from_the_hub_cannot_send_photos_to_a_server_that_it_names(monkeypatch):
    stored = {"model_type": "vqar", "judge": "http://127.0.0.1:9/v1"}
    monkeypatch.setattr("vqar_reward.registry.PreTrainedConfig.get_config_dict", lambda *_, **__: (stored, {}))
    with pytest.raises(InputError, match="would send your photos"):
        load_reward("someone/reward")
