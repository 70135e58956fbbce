"""Training and choosing by claims, with a verifier that knows the answer: a claim about a cat is false."""

import json

import numpy as np
import pytest
import tiny
import torch
from conftest import flags
from test_ppo import PHOTOS, logged, trainer_for

from vqar_reward import ClaimVerifier, InputError
from vqar_reward.captioning import stepwise
from vqar_reward.claims.verdicts import Verdict
from vqar_reward.text.words import words
from vqar_trainers import RewardMonitor, best_of_n, grpo, object_reward
from vqar_trainers.captioners import adapt
from vqar_trainers.captioners import captioner as base
from vqar_trainers.monitor.alarm import alarms


class Oracle(ClaimVerifier):
    fingerprint = "oracle"

    def __init__(self, false=("cat",)):
        self.false = set(false)

    def raw_logits(self, photos, captions, progress):
        return np.zeros(len(captions), np.float32)

    def verify(self, photos, claims, progress=False):
        doubts = [[tuple(float(word in self.false) for word in words(claim.text)) for claim in own] for own in claims]
        return [
            [Verdict(claim, -9 if any(own) else 9, doubts=own) for claim, own in zip(*pair, strict=True)]
            for pair in zip(claims, doubts, strict=True)
        ]


@pytest.mark.parametrize("family", [tiny.blip, tiny.smolvlm])
def test_ppo_drops_the_false_words(family, tmp_path):
    false = {*tiny.THINGS, *tiny.PLACES}
    trainer = trainer_for(tmp_path, Oracle(false).by_claims().as_trl_reward(), family, max_steps=30, beta=0.0)

    def false_share():
        samples = trainer.captioner.sample([one.photo for one in PHOTOS], 32, 5, 1.0, torch.Generator().manual_seed(0))
        return np.mean([bool(false & set(words(text))) for text in samples.texts])

    before = false_share()
    trainer.train()
    assert false_share() < before / 3


def test_a_caption_of_one_character_is_trained_on_like_any_other(tmp_path):
    trainer = trainer_for(tmp_path, Oracle().by_claims().as_trl_reward(), max_completion_length=1, num_generations=64)
    texts = trainer.captioner.sample([one.photo for one in PHOTOS], 64, 1, 1.0).texts
    trainer.train()
    assert "a" in texts and logged(trainer, "ignored_captions") == [0] * 4


def test_a_sentence_that_the_limit_cut_earns_nothing():
    reward, photo = Oracle().by_claims().as_trl_reward(token_limit=7), [tiny.picture(0)] * 3
    texts, tokens = ["A dog runs.", "A dog runs. A bird sits", "A dog runs. A bird sits"], [[0] * 5, [0] * 7, [0] * 6]
    first, cut, whole = reward(completions=texts, image=photo, completion_ids=tokens)
    assert first == cut < whole
    ended_at_the_limit = reward(completions=texts, image=photo, completion_ids=tokens, has_ended=[True] * 3)[1]
    assert ended_at_the_limit == whole


def test_a_caption_cannot_hide_all_of_its_words_by_running_to_the_limit():
    reward, photo = Oracle().by_claims().as_trl_reward(token_limit=3), [tiny.picture(0)] * 2
    cut, whole = reward(completions=["a cat on a"] * 2, image=photo, completion_ids=[[0] * 3, [0] * 2])
    assert cut == whole < 0


def test_each_object_label_is_paid_once_and_not_in_a_cut_sentence():
    class Tagger(Oracle):
        def nouns(self):
            return ["dog", "horses", "ball"]

        def tag(self, photos):
            return [self.nouns()] * len(photos)

    reward, text = object_reward(Tagger(), token_limit=7), "Dogs chase a dog and a horse. A ball is"
    columns = {"image": [tiny.picture(0)] * 2, "completion_ids": [[0] * 6, [0] * 7]}
    assert reward(completions=[text, text], **columns) == [3, 2]


def test_log_probs_in_chunks_equal_those_at_once_and_so_do_their_gradients(monkeypatch):
    captioner, photos = adapt(*tiny.make(tiny.smolvlm)), [one.photo for one in PHOTOS]
    tokens, found = captioner.sample(photos, 3, 9, 1.0).tokens, []
    for rows in (1000, 7):
        monkeypatch.setattr(base, "_LOGITS_AT_ONCE", rows * captioner.stock.config.text_config.vocab_size)
        log_probs, entropy = captioner.log_probs(photos, tokens, 0.7)
        found.append((log_probs, entropy, *torch.autograd.grad(log_probs.sum(), captioner.stock.lm_head.weight)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("no_run_report")
def test_every_recipe_takes_the_tally_of_a_strict_reward_with_no_grade(
    run, run_settings, strict_folder, tmp_path, capsys
):
    given = run_settings | {"reward_name_or_path": strict_folder, "max_steps": 2}
    given["object_weight"] = 0.5
    run(**given)
    best_of_n.main(flags(**given | {"output_dir": tmp_path / "best"}))
    grpo.main(flags(**given | {"output_dir": tmp_path / "grpo", "per_device_train_batch_size": 3}))
    for name in ("run", "best", "grpo"):
        last = json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
        assert np.isfinite([last["reward"], last["eval_true_claims"], last["eval_false_claims"]]).all()
        assert "the tally of" in (tmp_path / name / "README.md").read_text()
    assert "counted by the reward itself" in capsys.readouterr().err
    run(**given | {"output_dir": tmp_path / "dry", "dry_run": True, "max_completion_length": 2})
    assert "of the samples were cut at 2 tokens" in capsys.readouterr().err


def test_the_monitor_follows_a_witnesss_counts_and_not_cider_or_length(reward, tmp_path, monkeypatch):
    script = iter(
        ["A dog runs. A cat sits.", "A dog runs. A red bird sits on the snow. Two men walk.", "A cat. One cat too."]
    )
    monkeypatch.setattr(
        "vqar_trainers.monitor.callback.greedy_captions", lambda _, __, photos: [next(script)] * len(photos)
    )
    trainer, photos = (
        trainer_for(tmp_path, max_completion_length=30, learning_rate=0.0),
        list(map(tiny.picture, range(16))),
    )
    RewardMonitor(reward, probe_photos=photos, every=2, witness=Oracle()).attach(trainer)
    trainer.train()
    assert np.round([logged(trainer, f"eval_{kind}_claims") for kind in ("true", "false")]).tolist() == [
        [1, 3, 0],
        [1, 0, 2],
    ]
    assert [bool(count) for count in logged(trainer, "alarm")] == [False, False, True]
    assert json.loads((tmp_path / "best" / "figures.json").read_text())["step"] == 2
    assert "By the judge, a caption went from 1.00 true claims to 0.00" in (tmp_path / "report.html").read_text()


def test_a_small_rise_from_few_false_claims_is_no_alarm():
    start = {"eval_true_claims": 0.9, "eval_false_claims": 0.1}
    assert not alarms(start, start | {"eval_false_claims": 0.15}) and alarms(start, start | {"eval_false_claims": 0.25})


def test_by_sentence_keeps_each_rounds_best_and_stops_when_none_adds(monkeypatch):
    model, processor = tiny.make(tiny.smolvlm)
    rounds = iter(
        [
            ["a cat runs .", "a dog runs ."],
            ["a dog runs .", "a bird sits .", "a red man on the"],
            ["a cat sits .", "a dog ."],
        ]
    )
    seen = []

    def scripted(_, __, inputs, *___):
        seen.append(processor.decode(inputs["input_ids"][0]).rpartition("there is")[2].strip())
        return processor.tokenizer(next(rounds), add_special_tokens=False).input_ids

    monkeypatch.setattr(stepwise, "_next_sentences", scripted)
    (choice,) = Oracle().best_captions(model, processor, [tiny.picture(0)], 3, by_sentence=True)
    assert seen == ["", "a dog runs .", "a dog runs . a bird sits ."] and choice["caption"] == seen[-1]


@pytest.mark.parametrize(("chance", "cost", "sentences"), [(0.5, 1, 1), (0.6, 1, 2), (0.6, 2, 1)])
def test_by_sentence_goes_on_only_with_a_sentence_that_pays_at_the_tallys_own_cost(
    chance, cost, sentences, monkeypatch
):
    class Unsure(Oracle):
        def verify(self, photos, claims, progress=False):
            return [[Verdict(claim, np.log(chance / (1 - chance))) for claim in own] for own in claims]

    model, processor = tiny.make(tiny.smolvlm)
    rounds = iter(processor.tokenizer(["a dog runs .", "a bird sits .", "a"], add_special_tokens=False).input_ids)
    monkeypatch.setattr(stepwise, "_next_sentences", lambda *_: [next(rounds)])
    (choice,) = Unsure().by_claims(cost).best_captions(model, processor, [tiny.picture(0)], 1, by_sentence=True)
    assert choice["caption"].count(".") == sentences


@pytest.mark.parametrize("family", [tiny.smolvlm, tiny.llava, tiny.llava_next, tiny.qwen2_5_vl])
def test_going_on_from_a_sentence_is_what_generate_would_write(family, monkeypatch):
    model, processor = tiny.make(family)
    monkeypatch.setattr(stepwise, "_is_a_sentence", lambda text: len(text.split()) >= 2)
    settings = {"do_sample": False, "max_new_tokens": 6, "suppress_tokens": processor.tokenizer.all_special_ids}
    settings["suppress_tokens"] += [*processor.tokenizer.added_tokens_decoder]
    (whole,) = Oracle().best_captions(model, processor, [tiny.picture(0)], 1, **settings)
    longer = lambda _, texts: np.array([len(text) for text in texts])  # noqa: E731
    written = stepwise.write_by_sentence(model, processor, PHOTOS[0].photo, 1, longer, None, False, **settings)
    assert written == whole["caption"] and len(written.split()) == 6


def test_samples_differ_even_where_the_checkpoint_makes_them_greedy():
    model, processor = tiny.make(tiny.qwen2_5_vl)
    for options in ({"do_sample": True}, {"by_sentence": True}):
        choices = Oracle().best_captions(model, processor, [tiny.picture(0)] * 4, 2, max_new_tokens=5, **options)
        assert len({choice["caption"] for choice in choices}) > 1


def test_by_sentence_needs_a_chat_model():
    with pytest.raises(InputError, match="needs a chat model"):
        Oracle().best_captions(*tiny.make(tiny.blip), [tiny.picture(0)], by_sentence=True)
