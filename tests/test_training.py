"""`train`, `calibrate`, `evaluate` and `ablate`, on toy raters."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
from scipy.special import expit

from vqar_reward import InputError, Settings, VQARReward, calibrate, evaluate, load_corpus, load_ratings, train
from vqar_reward.data.ratings import photo_keys
from vqar_reward.evaluation.baseline import beside_cosine
from vqar_reward.fitting import search
from vqar_reward.fitting.settings import VARIANTS
from vqar_reward.fitting.stages import fit
from vqar_reward.scorers.cosine import Cosine
from vqar_reward.stats import metrics
from vqar_reward.text.falsifier import Falsifier
from vqar_reward.text.malformed import Editor

QUICK = ["--members", 2, "--hidden-size", 8, "--epochs", 1, "--negatives", 20]


@pytest.fixture(autouse=True)
def tiny_packaged_model(monkeypatch, reward_folder):
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED", reward_folder)


def edited(ratings, folder, edit):
    table = pd.read_csv(ratings)
    edit(table.assign(image=[ratings.parent / name for name in table.image])).to_csv(folder / "edited.csv", index=False)
    return folder / "edited.csv"


def test_the_head_learns_what_cosine_cannot(reward, ratings):
    test = load_corpus(ratings).test
    scores = beside_cosine(reward, test.image, test.caption)
    figures = {name: metrics.agreement(own, test.rating.to_numpy()) for name, own in scores.items()}
    extra, has_cat = scores["reward"] - scores["cosine"], test.caption.str.contains("cat").to_numpy()
    assert extra[has_cat].mean() < extra[~has_cat].mean() - 0.05  # The toy raters dislike cats.
    assert figures["reward"]["spearman"] > figures["cosine"]["spearman"]
    assert figures["reward"]["brier"] < figures["cosine"]["brier"]


def test_test_ratings_never_reach_the_model(reward, ratings, quick):
    corpus = load_corpus(ratings)
    flipped = replace(corpus, test=corpus.test.assign(rating=1 - corpus.test.rating))
    first, second = (train(c, reward, quick).score(corpus.dev.image, corpus.dev.caption) for c in (corpus, flipped))
    np.testing.assert_array_equal(first, second)
    assert set(reward.config.trained_photos) == {*photo_keys(corpus.train), *photo_keys(corpus.dev)}


def test_train_needs_only_ratings_and_compares_with_the_packaged_model(command, other_ratings, tmp_path):
    result = command("train", "--ratings", other_ratings, "--output", tmp_path / "new", *QUICK)
    assert result.exit_code == 0
    assert [line.split()[0] for line in result.stdout.splitlines()[2:5]] == ["new", "packaged", "cosine"]
    assert "started from the fast reward" in (tmp_path / "new" / "README.md").read_text()

    again = command("train", "--ratings", other_ratings, "--output", tmp_path / "new")
    assert again.exit_code == 1 and "--overwrite" in again.stderr


def test_train_says_when_the_heads_cannot_carry_on(reward, other_ratings, quick, caplog):
    corpus = load_corpus(other_ratings)
    fit(reward, corpus, replace(quick, epochs=0))
    assert "anew" not in caplog.text
    fit(reward, corpus, replace(quick, epochs=0, members=1))
    assert "the heads start anew" in caplog.text and "has --members 2." in caplog.text


def test_train_warns_when_the_new_model_loses(reward, other_ratings, quick, caplog):
    train(load_corpus(other_ratings), reward, replace(quick, terms=["length", "photo_hubness"], epochs=0))
    assert "test rho is below that of: packaged, cosine" in caplog.text


def test_train_from_a_backbone_with_every_source(command, backbone, ratings, photo_folder, tmp_path):
    exploits = tmp_path / "exploits.jsonl"
    exploits.write_text(json.dumps({"image": "photos/200.png", "caption": "dog dog grass"}))
    sources = ["--captioned-photos", photo_folder, "--extra-captions", photo_folder, "--exploits", exploits]
    flags = ["--backbone", backbone, "--form-steps", 5, "--credit", "By toy raters.", *sources, *QUICK]
    assert command("train", "--ratings", ratings, "--output", tmp_path / "new", *flags).exit_code == 0
    assert "By toy raters." in (tmp_path / "new" / "README.md").read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda table: table.assign(yes=0, no=3), "accepted 0 of"),
        (lambda table: table[:100], "too few to split"),
        (lambda table: table.assign(yes=0.5), "whole number"),
        (lambda table: table.assign(image="absent.png"), "absent.png does not exist"),
    ],
)
def test_unusable_ratings_stop_training_before_it_starts(command, ratings, tmp_path, edit, message):
    result = command("train", "--ratings", edited(ratings, tmp_path, edit), "--output", tmp_path / "new")
    assert result.exit_code == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "new").exists()


def test_settings_out_of_range_are_refused():
    with pytest.raises(InputError, match="dropout must be at least 0 and below 1"):
        Settings(dropout=1.0)


def test_calibrate_fits_stricter_raters_and_keeps_the_order(command, reward, other_ratings, tmp_path):
    strict = edited(other_ratings, tmp_path, lambda table: table.assign(no=2 * table.no + 3))
    assert command("calibrate", "--ratings", strict, "--output", tmp_path / "strict").exit_code == 0
    calibrated, rated = VQARReward.from_pretrained(tmp_path / "strict", dtype="float32"), load_ratings(strict)
    before, after = (model.score(rated.image, rated.caption) for model in (reward, calibrated))
    assert metrics.spearman(before, after) == pytest.approx(1)
    assert after.mean() == pytest.approx(rated.rating.mean(), abs=1e-3) != before.mean()
    assert calibrated.config.thresholds != reward.config.thresholds


def test_calibrate_refuses_to_reverse_the_order(command, other_ratings, tmp_path):
    flipped = edited(other_ratings, tmp_path, lambda table: table.assign(yes=table.no, no=table.yes))
    assert "would reverse" in command("calibrate", "--ratings", flipped, "--output", tmp_path / "new").stderr


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda table: table[table.image.isin(table.image.unique()[:3])], "have 3, with"),
        (lambda table: pd.concat([table[table.yes < 3], table[table.yes > 3][:2]]), ", with 2 and"),
    ],
)
def test_calibrate_refuses_too_few_ratings_and_says_how_many_it_needs(command, other_ratings, tmp_path, edit, message):
    result = command("calibrate", "--ratings", edited(other_ratings, tmp_path, edit), "--output", tmp_path / "new")
    assert "ratings of 10 photos, with 10 accepted and 10 rejected" in result.stderr and message in result.stderr
    assert not (tmp_path / "new").exists()


def test_training_stores_no_thresholds_from_a_small_dev_split(reward, other_ratings, quick, caplog):
    config = fit(reward, load_corpus(other_ratings), replace(quick, epochs=0)).config
    assert config.thresholds == config.cosine_thresholds == {} and "have 7, with" in caplog.text


def test_cosine_keeps_its_order_though_the_raters_disagree_with_it(reward, other_ratings, monkeypatch):
    rated = load_ratings(other_ratings)
    contrary = -reward.logits(rated.image, rated.caption) / 50
    monkeypatch.setattr(Cosine, "raw_logits", lambda *_, **__: contrary)
    calibrate(reward, rated)
    scores = beside_cosine(reward, rated.image, rated.caption)["cosine"]
    assert metrics.spearman(scores, contrary) == pytest.approx(1)
    assert scores.mean() == pytest.approx(rated.rating.mean(), abs=0.01)


def test_a_stored_reward_with_a_falling_line_gets_plain_cosine(reward, other_ratings, tmp_path):
    rated = load_ratings(other_ratings)
    scale, bias = reward.config.cosine_calibration
    cosines = (reward.baseline().logits(rated.image, rated.caption) - bias) / scale
    reward.config.cosine_calibration = [-scale, bias]
    reward.save_pretrained(tmp_path)
    stored = VQARReward.from_pretrained(tmp_path, dtype="float32")
    found = beside_cosine(stored, rated.image, rated.caption)["cosine"]
    np.testing.assert_allclose(found, expit(cosines), atol=1e-5)
    assert not stored.baseline().calibration.thresholds


@pytest.mark.parametrize(("name", "more"), [("train", QUICK), ("calibrate", [])])
def test_a_reward_made_from_one_that_bundles_its_models_loads(command, strict, other_ratings, tmp_path, name, more):
    strict.preload().config.update({"backbone": str(tmp_path / "gone"), "verifier": str(tmp_path / "gone too")})
    strict.save_pretrained(tmp_path / "bundle", include_backbone=True)
    words = "--ratings", other_ratings, "--model", tmp_path / "bundle", "--output", tmp_path / "new", *more
    assert command(name, *words).exit_code == 0
    shutil.rmtree(tmp_path / "bundle")
    new = VQARReward.from_pretrained(tmp_path / "new", dtype="float32")
    assert [model.identity for model in new.frozen_models] == [model.identity for model in strict.frozen_models]


def test_evaluate_measures_every_model_on_the_photos_that_none_trained_on(command, reward, other_ratings, tmp_path):
    rated = load_ratings(other_ratings)
    seen = photo_keys(rated).unique()[:25]
    rated = rated[~photo_keys(rated).isin(seen)]
    reward.config.trained_photos = list(seen)
    reward.save_pretrained(tmp_path / "mine")
    mine = str(tmp_path / "mine")
    models = "--model", "cosine", "--model", mine, "--model", "fast"
    done = command("evaluate", "--ratings", other_ratings, *models, "--perturbed", 0, "--output", tmp_path / "out")

    results = json.loads((tmp_path / "out" / "metrics.json").read_text())
    scores = beside_cosine(reward, rated.image, rated.caption)
    rho = {name: metrics.spearman(values, rated.rating.to_numpy()) for name, values in scores.items()}
    found = {name: model["spearman"] for name, model in results["models"].items()}
    assert found == pytest.approx({"cosine": rho["cosine"], mine: rho["reward"], "fast": rho["reward"]}, abs=1e-4)
    gaps = results["differences"]["ratings"]["spearman"]
    assert gaps["cosine"][mine]["value"] == pytest.approx(rho["cosine"] - rho["reward"], abs=1e-4)
    assert gaps[mine]["fast"] == {"value": 0, "low": 0, "high": 0}
    for text in (done.stdout, (tmp_path / "out" / "report.html").read_text()):
        assert "compares 3 rewards" in text and "of 15 photos" in text and "cosine minus fast" in text


def test_evaluate_measures_every_model_on_labelled_claims(command, reward, strict_folder, photo_folder, tmp_path):
    photos = sorted(photo_folder.glob("*.png"))
    claims = [{"start": 0, "end": 10, "label": "true"}, {"start": 12, "end": 22, "label": "false"}]
    rows = [{"image": p.name, "split": "test", "caption": "A dog runs. A cat sits.", "claims": claims} for p in photos]
    (photo_folder / "claims.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def measured(*models):
        flags = [word for model in models for word in ("--model", model)]
        command("evaluate", "--claims", photo_folder / "claims.jsonl", *flags, "--output", tmp_path / "out")
        return json.loads((tmp_path / "out" / "metrics.json").read_text())

    alone = {name: measured(name)["by_source"] for name in ("fast", str(strict_folder))}
    both = measured(*alone)
    assert {name: model["by_source"] for name, model in both["models"].items()} == alone
    for measure in ("auc", "bias", "false_marked", "true_marked"):
        first, second = (figures["all"][measure]["value"] for figures in alone.values())
        assert both["differences"]["all"][measure]["fast"][str(strict_folder)]["value"] == pytest.approx(first - second)


def test_evaluate_writes_the_figures_of_the_api(command, reward, other_ratings, tmp_path):
    rows = [{"image": "a.png", "captions": [tiny.sentence(n), tiny.sentence(n + 1)], "label": 1} for n in range(5)]
    (tmp_path / "pascal_50s.json").write_text(json.dumps(dict.fromkeys(["HC", "HI", "HM", "MM"], rows)))
    tiny.picture(999).save(tmp_path / "a.png")
    flags = ["--pascal50s", tmp_path, "--perturbed", 10]
    assert command("evaluate", "--ratings", other_ratings, "--output", tmp_path / "out", *flags).exit_code == 0

    figures, rated = json.loads((tmp_path / "out" / "metrics.json").read_text()), load_ratings(other_ratings)
    expected = metrics.agreement(reward.score(rated.image, rated.caption), rated.rating.to_numpy())
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    preferred = np.mean([np.diff(reward.logits(tmp_path / "a.png", row["captions"])) > 0 for row in rows])
    assert figures["pascal50s"]["mean"]["reward"]["value"] == pytest.approx(preferred)
    assert {"synonym", "noun-phrase swap", "distractor", "object masking"} >= set(figures["perturbations"]["paper"])
    assert figures["perturbations"]["trained"]["cut off"]["edit_wins"]["reward"]["value"] < 0.2


def test_evaluate_leaves_out_trained_photos_even_when_renamed(reward, ratings, tmp_path):
    table = load_ratings(ratings)
    for image in table.image.unique():
        shutil.copy(image, tmp_path / f"copy-{image.rpartition('/')[2]}")
    renamed = edited(ratings, tmp_path, lambda t: t.assign(image=[f"copy-{path.name}" for path in t.image]))
    figures = evaluate(reward, renamed, perturbed=0)
    assert figures["photos"] == table[table.split == "test"].image.nunique() == 60 - figures["left_out_photos"]


def test_captions_stay_text_in_the_report(reward, other_ratings, tmp_path):
    marked = edited(other_ratings, tmp_path, lambda table: table.assign(caption=table.caption + "<script>")[:60])
    evaluate(reward, marked, tmp_path, perturbed=0)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page


def test_ablate_trains_a_different_head_for_every_variant(command, ratings, tmp_path):
    assert command("ablate", "--ratings", ratings, "--output", tmp_path, "--seeds", 1, *QUICK).exit_code == 0
    table = pd.read_csv(tmp_path / "ablations.csv")
    assert table.variant.to_list() == [*VARIANTS, "cosine"]
    assert table.mse.is_unique


def test_the_grid_search_keeps_its_best_trial(reward, ratings, quick, monkeypatch):
    monkeypatch.setattr(search, "GRID", {"hidden_size": [4, 8], "object_labels": [0, 4]})
    config = train(load_corpus(ratings), reward, replace(quick, epochs=1), grid=True).config
    best = min(config.provenance["grid"], key=search.selection_key)
    assert len(config.provenance["grid"]) == 4
    assert (config.hidden_size, config.object_labels) == (best["hidden_size"], best["object_labels"])


def test_ties_on_rho_go_to_lower_mse_and_then_higher_auc():
    best_first = [(0.6, 0.9, 0.1), (0.5, 0.1, 0.9), (0.5001, 0.1, 0.8), (0.5002, 0.2, 0.9)]
    trials = [dict(zip(("spearman", "mse", "auc"), row, strict=True)) for row in best_first]
    assert sorted(random.Random(0).sample(trials, 4), key=search.selection_key) == trials


def test_exploits_lose_score(reward, ratings, quick, tmp_path):
    corpus = load_corpus(ratings)
    photos = [example.photo for example in corpus.accepted]
    gamed = [replace(example, captions=["two dog runs in snow"]) for example in corpus.accepted]
    settings = replace(quick, negatives=1, negatives_weight=1.0)
    without, against = (fit(reward, replace(corpus, exploits=e), settings, new_heads=True) for e in ([], gamed))
    texts = ["two dog runs in snow"] * len(photos)
    assert against(photos, texts).faithfulness.mean() < without(photos, texts).faithfulness.mean() - 0.5


def test_every_kind_of_negative_changes_a_caption():
    caption, rng = "two small dogs sitting on a table with a cat", random.Random(0)
    editor = Editor([caption, "a man with a hat runs on the beach"], rng)
    falsifier = Falsifier(["dogs", "table", "cat", "hat", "birds"], rng)
    assert [kind for kind in editor.kinds if editor.damage(caption, kind) == caption] == []
    assert [kind for kind in falsifier.kinds if falsifier.falsify(caption, kind) == caption] == []
