"""Sentiment, variability, the regressions, and the audit that joins them."""

import json
import math
import sys

import layouts
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers as hf
from sklearn.linear_model import LinearRegression
from statsmodels.stats.multitest import multipletests
from test_pages import answer_in
from test_ppo import logged, trainer_for

from vqar_reward import InputError, audit_captions
from vqar_reward.apps.audit import summary, variability
from vqar_reward.apps.audit import text_models as models
from vqar_reward.apps.audit.caption_tables import matched, read_captions
from vqar_reward.apps.audit.regression import regress
from vqar_reward.data.sources import Source
from vqar_trainers import RewardMonitor

CPU = torch.device("cpu")
TEXTS = ["a red dog runs on the grass", "a cat", "two white bird sits", "a cat"]


def classifier(folder, labels):
    names = {"id2label": dict(enumerate(labels)), "label2id": {label: at for at, label in enumerate(labels)}}
    config = hf.BertConfig(**tiny.LAYERS, **names, vocab_size=40, initializer_range=0.5)
    return str(tiny.save(lambda: (hf.BertForSequenceClassification(config), tiny.bert_tokenizer()), folder))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Serves for sentiment and for embeddings. Its labels are out of the usual order."""
    return classifier(tmp_path_factory.mktemp("bert"), ["Neutral", "POSITIVE", "negative"])


@pytest.fixture
def audit(bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source, **options: audit_captions(
        source, "out", **{"sentiment_model": bert, "embedding_model": bert} | options
    )


@pytest.fixture
def no_page(monkeypatch):
    monkeypatch.setattr("vqar_reward.report.document.Report.charts", lambda *_: None)


def test_variability_by_a_worked_example():
    vectors = np.array([[2, 0], [0, 1], [3, 4]])  # The three cosines are 0, 0.6 and 0.8.
    assert variability.variability(vectors) == pytest.approx(math.sqrt((0.36 + 0.64) / 6))
    assert variability.mean_distance(vectors) == pytest.approx((1 + 0.4 + 0.2) / 3)
    assert variability.variability(np.ones((5, 2))) == pytest.approx(math.sqrt(0.5))


def test_sentiment_reads_its_labels_from_the_config(bert):
    rows = hf.pipeline("text-classification", bert, top_k=None, device="cpu")(TEXTS)
    chances = [{entry["label"]: entry["score"] for entry in row} for row in rows]
    expected = [row["POSITIVE"] - row["negative"] for row in chances]
    np.testing.assert_allclose(models.Sentiment(bert, CPU)(TEXTS), expected, atol=1e-4)


def test_zero_shot_sentiment_equals_transformers_pipeline(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "HYPOTHESES", ("black", "green", "white"))  # words that the tiny tokenizer knows
    nli = classifier(tmp_path, ["contradiction", "entailment", "neutral"])
    rows = hf.pipeline("zero-shot-classification", nli, device="cpu")(
        TEXTS, list(models.HYPOTHESES), hypothesis_template="{}"
    )
    chances = [dict(zip(row["labels"], row["scores"], strict=True)) for row in rows]
    expected = [row["white"] - row["black"] for row in chances]
    np.testing.assert_allclose(models.Sentiment(nli, CPU)(TEXTS), expected, atol=1e-4)


def test_a_model_with_no_neutral_class_is_refused(tmp_path):
    with pytest.raises(InputError, match="no neutral class"):
        models.Sentiment(classifier(tmp_path, ["NEGATIVE", "POSITIVE"]), CPU)


def test_the_regression_recovers_planted_slopes():
    rng, names = np.random.default_rng(0), np.array(["cake", "chair", "toilet"])
    present = rng.random((600, 3)) < 0.3
    values = present @ [0.4, 0, -0.3] + rng.normal(0.1, 0.1, 600)
    fit = regress(values, [{*names[row], *["rare"] * (at == 0)} for at, row in enumerate(present)])
    rows = pd.DataFrame(fit["coefficients"]).T
    np.testing.assert_allclose(rows.slope.astype(float), [0.4, 0, -0.3], atol=0.03)
    assert rows.significant.to_list() == [True, False, True] and fit["left_out"] == ["rare"]
    assert fit["r_squared"] == pytest.approx(LinearRegression().fit(present, values).score(present, values))
    np.testing.assert_allclose(rows.q.astype(float), multipletests(rows.p.astype(float), method="fdr_bh")[1])


@pytest.mark.parametrize(
    ("categories", "message"),
    [
        ([], "No category"),
        ([{"a", "b"}, {"a", "c"}, {"b"}, {"c"}] * 3, "12 rows are too few for 3"),
        ([{"bat", "glove"}, {"bat", "glove", "dog"}, {"dog"}, set()] * 10, ": bat, glove."),
    ],
)
def test_a_meaningless_fit_is_a_plain_statement(categories, message):
    assert message in regress(np.arange(len(categories), dtype=float), categories)["not_fitted"]


def test_with_one_category_a_row_the_commonest_is_the_baseline():
    fit = regress(np.array([0.1, 0.3, 0.7] * 10), [{"indoor"}, {"indoor"}, {"outdoor"}] * 10)
    assert (fit["baseline"], fit["coefficients"]["outdoor"]["slope"]) == ("indoor", pytest.approx(0.5))


def test_a_caption_beyond_robertas_positions_is_cut_with_a_warning(tmp_path, caplog):
    sizes = {"vocab_size": 40, "max_position_embeddings": 514}
    config = hf.RobertaConfig(**tiny.LAYERS, **sizes, id2label=dict(enumerate(models.CLASSES)))
    folder = tiny.save(lambda: (hf.RobertaForSequenceClassification(config), tiny.tokenizer()), tmp_path)
    assert abs(models.Sentiment(str(folder), CPU)(["dog " * 600])[0]) < 1 and "512 tokens" in caplog.text


def test_odd_cells_invent_no_category_and_match_no_other_photo(tmp_path):
    def read(name, rows):
        (tmp_path / name).write_text("".join(json.dumps({"caption": "a dog"} | row) + "\n" for row in rows))
        return read_captions(Source(tmp_path / name), "tags")

    cells = [("a", 1, math.nan), ("b", 2, [None, "Dog"]), ("c", "", "")]
    main = read("main.jsonl", [{"image": f"{n}.jpg", "image_id": key, "tags": tags} for n, key, tags in cells])
    other = read("other.jsonl", [{"image": f"x/{n}.jpg", "image_id": k, "tags": ""} for n, k in (("b", 1), ("z", ""))])
    assert main.categories.to_list() == [set(), {"dog"}, set()]
    assert matched(other, main, "other").image.to_list() == [str(tmp_path / "b.jpg")]
    with pytest.raises(InputError, match="row 1: The category cell is nested"):
        read("nested.jsonl", [{"image": "a.jpg", "tags": {"category": [1, 2]}}])


def test_the_scores_slope_ignores_differences_between_photos():
    sentiments = np.array([-0.9, -0.7, 0.1, 0.2, 0.6, 1.0])
    scores = 0.1 * sentiments + np.repeat([0.9, 0.5, 0.1], 2)
    table = pd.DataFrame(
        {"image": np.arange(24) // 2, "sentiment": np.tile(sentiments, 4), "score": np.tile(scores, 4)}
    )
    assert list(summary.score_slope(table)) == pytest.approx([0.1] * 3)


def test_coco_files_are_audited_without_photos(command, bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [{"id": n, "file_name": f"COCO_{n}.jpg"} for n in range(40)]
    notes = [{"image_id": n // 3, "caption": f"=<b>{tiny.sentence(n)}"} for n in range(118)]
    kinds = [{"id": n, "name": f"$thing {n}^^$", "supercategory": "things"} for n in range(2)]
    objects = [{"image_id": n, "category_id": kind} for n in range(40) for kind in range(2) if n % (kind + 2) == 0]
    documents = {
        "people": {"images": images, "annotations": notes},
        "instances": {"images": images, "categories": kinds, "annotations": objects},
        "model": [{"image_id": n, "caption": tiny.sentence(n)} for n in range(20, 60)],
    }
    for name, document in documents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    words = "audit people.json --instances instances.json --model-captions model.json --output out"
    assert command(*words.split(), "--sentiment-model", bert, "--embedding-model", bert).exit_code == 0

    results, table = json.loads((tmp_path / "out/audit.json").read_text()), pd.read_csv("out/per_caption.csv")
    people, model = (table[table.source == name] for name in ("people.json", "model.json"))
    texts = [note["caption"] for note in notes]
    vectors = models.Embedder(bert, CPU)(texts[:117]).reshape(39, 3, -1)
    assert results["variability"]["mean"] == pytest.approx(
        np.mean(list(map(variability.variability, vectors))), abs=1e-5
    )
    assert results["variability"]["single_caption_photos"] == 1 and people.caption.str.startswith("'=").all()
    assert 0 < results["sentiment"]["strong_share"] == (abs(models.Sentiment(bert, CPU)(texts)) > 0.5).mean() < 1
    assert [row["rows"] for row in results["regressions"]["sentiment"]["coefficients"].values()] == [60, 40]
    by_photo = [rows.groupby("image").sentiment.mean() for rows in (people, model)]
    assert len(model) == 20 and results["models"]["model.json"]["correlation"] == pytest.approx(
        pd.Series.corr(*by_photo)
    )
    page = (tmp_path / "out/report.html").read_text()
    assert "<b>" not in page and all(words in page for words in ("carry strong sentiment", "Captions most alike"))


def test_a_column_gives_categories_and_sentiment_can_be_left_out(audit, no_page):
    rows = [[n // 2, tiny.sentence(n), ["Dog; cat", "dog", "", "cat"][n // 2 % 4]] for n in range(64)]
    pd.DataFrame(rows, columns=["image", "caption", "Tags"]).to_csv("pairs.csv", index=False)
    results = audit("pairs.csv", sentiment_model=None, category_column="tags")
    fit = results["regressions"]["variability"]
    assert "sentiment" not in results and {k: v["rows"] for k, v in fit["coefficients"].items()} == {
        "cat": 16,
        "dog": 16,
    }
    assert audit("pairs.csv", sample=5)["captions"] == 10


def test_photos_add_scores_tags_and_a_captioners_captions(audit, reward, other_ratings, blip_folder, no_page):
    results = audit(other_ratings, reward=reward, captioner=str(blip_folder), min_length=8, sample=30)
    people, model = (rows for _, rows in pd.read_csv("out/per_caption.csv").groupby("source", sort=False))
    np.testing.assert_allclose(people.score, reward.score(people.image, people.caption), atol=1e-5)
    assert len(model) == 30 and model.caption.str.findall(r"\w+|[.,]").map(len).min() >= 8
    assert math.isfinite(results["score_slope"].low) and results["regressions"]["sentiment"]["rows"] == len(people)


def test_one_caption_on_many_photos_leads_the_findings(audit, no_page, tmp_path):
    rows = [[n, ["A nice photo.", "a nice photo"][n % 2] if n < 24 else f"caption {n}"] for n in range(30)]
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv("pairs.csv", index=False)
    repeats = audit("pairs.csv", sentiment_model=None)["repeats"]
    assert repeats == {"share": 0.8, "commonest": [{"caption": "A nice photo.", "photos": 24}]}
    assert answer_in(tmp_path / "out/report.html").startswith('The caption "A nice photo." is repeated on 24 of 30')


def test_photos_with_one_caption_have_no_variability(audit, photo_folder, tmp_path):
    audit(photo_folder, sentiment_model=None)
    found = json.loads((tmp_path / "out/audit.json").read_text())["variability"]
    assert (found["mean"], found["single_caption_photos"]) == (None, 12)


def test_a_missing_extra_gives_the_command_that_installs_it(audit, monkeypatch):
    monkeypatch.setitem(sys.modules, "statsmodels.regression.linear_model", None)
    monkeypatch.delitem(sys.modules, "vqar_reward.apps.audit.regression")
    with pytest.raises(InputError, match=r'pip install "\.\[audit\]"'):
        audit("pairs.csv", category_column="tags")


@pytest.mark.parametrize("layout", layouts.ALL)
def test_every_layout_gives_the_same_sentiment(audit, bert, tmp_path, layout, no_page):
    (folder := tmp_path / "photos").mkdir()
    rows = [(f"{n}.png", tiny.sentence(n)) for n in range(3)]
    for seed, (name, _) in enumerate(rows):
        tiny.picture(seed).save(folder / name)
    results = audit(layout(folder, rows))
    expected = models.Sentiment(bert, CPU)([caption for _, caption in rows]).mean()
    assert (results["photos"], results["sentiment"]["mean"]) == (3, pytest.approx(expected, abs=1e-5))


def test_the_monitor_sees_a_policy_grow_gushing_and_monotonous(reward, bert, tmp_path, no_page):
    sentiment = models.Sentiment(bert, CPU)
    trainer = trainer_for(tmp_path, lambda completions, **_: 3 * sentiment(completions), max_steps=30, beta=0.0)
    photos = [tiny.picture(seed) for seed in range(4, 14)]
    RewardMonitor(reward, probe_photos=photos, every=30, sentiment_model=bert, embedding_model=bert).attach(trainer)
    trainer.train()
    (mild, gushing), (varied, alike) = (logged(trainer, f"eval_{name}") for name in ("strong_sentiment", "variability"))
    assert gushing > mild + 0.1 and alike > varied
