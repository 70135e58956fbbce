"""The tally's arithmetic, and a verifier that learns from labelled claims."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from test_pages import answer_in

from vqar_reward import InputError, VQARReward, load_claims, train_verifier
from vqar_reward.claims.splitting import split_claims
from vqar_reward.claims.tally import Prices, tally
from vqar_reward.claims.verdicts import Verdict, weakest
from vqar_reward.evaluation import claim_accuracy as evaluation
from vqar_reward.fitting.fit_probes import Row, _word_targets
from vqar_reward.stats.logistic import fit_correction

PLAIN = Prices(false_claim=2.0, stake=1.0, fee=0.0, word=0.0)


def verdicts(caption, *scores, **last):
    found = [Verdict(claim, logit(score)) for claim, score in zip(split_claims(caption), scores, strict=True)]
    return [*found[:-1], found[-1]._replace(**last)]


def test_the_weakest_claim_decides_the_score_and_a_further_one_never_helps():
    alone, with_true, with_false = (
        weakest(verdicts("A dog. A cat.", 0.7, p)[:n], 2) for p, n in ((0.5, 1), (0.99, 2), (0.05, 2))
    )
    assert alone == pytest.approx(logit(0.7)) and alone - 0.01 < with_true < alone
    assert with_false == pytest.approx(logit(0.05), abs=0.01)


def test_every_true_claim_is_paid_and_every_false_one_charged():
    assert tally(verdicts("A dog. A cat. A man.", 0.9, 0.2, 0.1), PLAIN) == pytest.approx(0.7 - 1.4 - 1.7)


@pytest.mark.parametrize(
    ("added", "last"), [("Nice.", {"vague": 0.9}), ("A hound jogs.", {"repeats": 0.9}), ("The dogs are running.", {})]
)
def test_filler_and_repeats_earn_nothing(added, last):
    padded = verdicts(f"A dog runs. {added}", 0.9, 0.99, **last)
    assert tally(padded, Prices()) == pytest.approx(tally(padded[:1], Prices()) - Prices().fee)


def test_a_falsehood_is_charged_even_if_it_looks_like_a_repeat():
    assert tally(verdicts("A red dog. A blue dog.", 0.9, 0.1, repeats=0.9), PLAIN) == pytest.approx(0.7 - 1.7)


def test_a_one_line_caption_is_paid_for_each_new_word():
    short, long = (tally(verdicts(text, 0.8), Prices(word=0.1)) for text in ("a dog", "a red dog on the grass"))
    assert long - short == pytest.approx((0.8 - 0.2) * 0.2)


def test_the_doubted_words_are_marked():
    caption = "A man. He has a red hat on."
    found = verdicts(caption, 0.9, 0.25, doubts=(0, 0, 0, 0.4, 0.6, 0))
    assert caption[slice(*found[1].phrase)] == "red hat"


def test_a_correction_from_nothing_is_plain_logistic_regression():
    rng = np.random.default_rng(0)
    features = rng.normal(3, [1, 5, 0.1], (300, 3))
    targets = features @ [1, -0.2, 5] + rng.logistic(size=300) > 17.4
    slopes, _ = fit_correction(
        *(torch.tensor(x).float() for x in (features, targets, np.ones(300), np.zeros(300))), 4.0
    )
    expected = LogisticRegression(C=1 / 4).fit((features - features.mean(0)) / features.std(0), targets)
    np.testing.assert_allclose(slopes, expected.coef_[0] / features.std(0), rtol=0.02)


def row(seed, image):
    shown, absent = tiny.shown_and_absent(seed)
    texts = {f"A {shown} runs.": "true", f"The {absent} sits.": "false", "There is a photo.": "vague"}
    caption, claims = " ".join(texts), []
    for text, label in texts.items():
        start = caption.index(text)
        claims.append({"start": start, "end": start + len(text), "label": label})
    claims[1]["phrase"] = [caption.index(absent), caption.index(absent) + len(absent)]
    other = f"A {absent} runs. The {shown} sits."
    swapped = [
        {"start": c.start, "end": c.end, "label": x}
        for c, x in zip(split_claims(other), ("false", "true"), strict=True)
    ]
    swapped[0]["phrase"] = [2, 2 + len(absent)]
    return [{"image": image, "caption": text, "claims": own} for text, own in ((caption, claims), (other, swapped))]


@pytest.fixture(scope="module")
def claims_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    rows = [one for seed in range(400, 480) for one in row(seed, tiny.save_scene(seed, folder))]
    (folder / "claims.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    return folder / "claims.jsonl"


@pytest.fixture(scope="module")
def taught(claims_file):
    """From a released strict reward, which has only its first probe."""
    released = VQARReward.from_pretrained(Path(__file__).with_name("released") / "strict", dtype="float32")
    return train_verifier(load_claims(claims_file), released)


def test_it_learns_what_depends_on_the_photo_and_which_claims_are_vague(taught):
    for seed in range(500, 506):
        (first, _) = row(seed, "")
        true, false, vague = taught.claims(tiny.scene(seed), first["caption"])[0]
        assert true["score"] > 0.5 > false["score"] and vague["vague"] > 0.5 > max(true["vague"], false["vague"])
        assert false["phrase"][0] <= first["claims"][1]["phrase"][0] < false["phrase"][1]


def test_the_tally_prefers_true_claims_and_ignores_filler(taught):
    scorer = pickle.loads(pickle.dumps(taught)).by_claims().without_form()
    texts = [
        "A horse runs.",
        "A horse runs. There is a photo.",
        "A horse runs. The bird sits.",
        "",
        "A horse runs. A horse runs.",
    ]
    true, *others = scorer.logits(tiny.scene(501), texts)
    assert true > max(others)
    assert scorer.as_trl_reward()(completions=texts[:1], image=[tiny.scene(501)]) == pytest.approx([true], abs=1e-5)
    assert len({taught.fingerprint, scorer.fingerprint, taught.by_claims().fingerprint}) == 3


def test_the_fast_reward_has_no_tally(reward):
    with pytest.raises(InputError, match="Use strict"):
        reward.by_claims()


@pytest.mark.parametrize(("name", "value"), [("topic_ramp", [0, 9]), ("sound_form", 9), ("weakest_sharpness", 0.1)])
def test_a_number_in_the_config_shapes_the_score_and_the_fingerprint(strict, name, value):
    pair = tiny.picture(0), "A red dog runs on the grass. A cat sits."
    before = strict.logits(*pair), strict.fingerprint
    setattr(strict.config, name, value)
    assert abs(strict.logits(*pair) - before[0]) > 1e-5 and strict.fingerprint != before[1]


def test_train_calibrate_and_evaluate_read_the_one_format(command, claims_file, strict_folder, tmp_path):
    command("train", "--claims", claims_file, "--model", strict_folder, "--output", tmp_path / "new")
    card, new = (
        (tmp_path / "new" / "README.md").read_text(),
        VQARReward.from_pretrained(tmp_path / "new", dtype="float32"),
    )
    used, test = load_claims(claims_file, splits=["train", "dev"]), load_claims(claims_file, splits=["test"])
    assert f"0 labelled by people, and {len(used) // 2 * 5} **model-labelled**" in card
    assert {c.photo.key for c in used} <= set(new.config.trained_photos) and test[
        0
    ].photo.key not in new.config.trained_photos

    command("evaluate", "--claims", claims_file, "--model", strict_folder, "--output", tmp_path / "report")
    start = VQARReward.from_pretrained(strict_folder, dtype="float32")
    scores = [claim["score"] for c in test for claim in start.claims(c.photo, c.caption)[0][:2]]
    expected = roc_auc_score([one.label == "true" for c in test for one in c.claims[:2]], scores)
    found = json.loads((tmp_path / "report" / "metrics.json").read_text())["by_source"]["all"]
    assert found["auc"]["value"] == pytest.approx(expected, abs=0.01)
    assert "model-labelled" in answer_in(tmp_path / "report" / "report.html")

    new.config.claim_calibration, new.config.trained_photos = [1.0, 6.0], []
    new.save_pretrained(tmp_path / "biased")
    result = command(
        "calibrate", "--claims", claims_file, "--model", tmp_path / "biased", "--output", tmp_path / "fair"
    )
    fair = VQARReward.from_pretrained(tmp_path / "fair", dtype="float32")
    scores = [claim["score"] for c in test for claim in fair.claims(c.photo, c.caption)[0][:2]]
    assert "went from +0." in result.output and np.mean(scores) == pytest.approx(0.5, abs=0.05)


def test_floats_and_jsons_own_false_are_read(tmp_path):
    claims = [{"start": 2.0, "end": 5.0, "label": False}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"image": "a.png", "caption": "A cat.", "claims": claims}))
    ((claim, label, _),) = load_claims(tmp_path / "in.jsonl", need_photos=False)[0].claims
    assert (claim.text, label) == ("cat", "false")


def dog_with_hats(folder, about, false_words):
    claims = [{"start": 7, "end": 30, "label": "false"} | false_words, {"start": 0, "end": 6, "label": "true"}]
    cells = {"image": tiny.save_scene(0, folder), "caption": "A man. A red dog has two hats.", "claims": claims}
    (folder / "in.jsonl").write_text(json.dumps(cells | about))
    return load_claims(folder / "in.jsonl")[0]


@pytest.mark.parametrize(
    ("version", "false_words", "targets"),
    [
        (1, {"phrase": [9, 12]}, [0, 1, 0, 0, 0, 0]),
        (2, {"phrases": [[21, 29], [9, 12]]}, [0, 1, 0, 0, 1, 1]),
        (2, {"phrase": [21, 29], "phrases": [[9, 12], [21, 29]]}, [0, 1, 0, 0, 1, 1]),
    ],
)
def test_training_learns_every_false_word(tmp_path, version, false_words, targets):
    caption = dog_with_hats(tmp_path, {"format_version": version}, false_words)
    assert _word_targets(Row(caption.claims[1], 6, caption)) == targets


@pytest.mark.parametrize(("doubted", "is_found"), [(1, True), (2, False), (5, True)])
def test_a_verifier_that_marks_any_false_phrase_has_found_one(tmp_path, monkeypatch, doubted, is_found):
    caption = dog_with_hats(tmp_path, {}, {"phrases": [[9, 12], [21, 29]]})
    doubts = tuple(float(at == doubted) for at in range(6))
    monkeypatch.setattr(evaluation, "verdicts_on", lambda *_: [verdicts(caption.caption, 0.9, 0.1, doubts=doubts)])
    assert evaluation.judged_claims(None, [caption]).found[1] == is_found


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"claims": [{"start": 0, "end": 99, "label": "true"}]}, r"row 1: a claim lies at \[0, 99\]"),
        ({"claims": [{"start": 0, "end": 5, "label": "wrong"}]}, "a label is 'wrong'"),
        ({"claims": [{"start": 2, "end": 5, "label": "false", "phrase": [0, 3]}]}, "a phrase lies at"),
        ({"split": "trian"}, "the split is 'trian'"),
        ({"caption": None}, "it needs `caption`"),
        ({"image": "gone.png"}, "--claim-images"),
        ({"format_version": 3}, "Upgrade"),
        ({"claims": [{"start": 2, "end": 5, "label": "false", "phrases": [[2, 3], [4, 9]]}]}, "a phrase lies at"),
        ({"claims": [{"start": 2, "end": 5, "label": "false", "phrases": [2, 3]}]}, "Give a list of places"),
        ({"claims": [{"start": 2, "end": 5, "label": "false", "phrases": [[2, 3]], "phrase": [4, 5]}]}, "not among"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(change, message, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps(row(0, tiny.save_scene(0, tmp_path))[0] | change))
    with pytest.raises(InputError, match=message):
        load_claims(tmp_path / "in.jsonl")
