"""`check`: its counts of claims, and the figures that no reward takes part in."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
from pycocoevalcap.cider.cider import Cider
from test_choosing import Oracle
from test_pages import answer_in, text_of
from typer.testing import CliRunner

from vqar_reward import load_claims
from vqar_reward.cli import app
from vqar_reward.data.images import Photo
from vqar_reward.stats import intervals
from vqar_reward.stats.corrected import corrected_count
from vqar_reward.text.chair import chair, mentions
from vqar_reward.text.coco_words import SYNONYMS
from vqar_trainers.captioners import adapt

CATEGORIES = [*SYNONYMS, "elephant", "orange", "wine glass"]


@pytest.mark.parametrize(
    ("caption", "named"),
    [
        ("Baby elephants and an adult cub.", "elephant"),
        ("A man walks along the train tracks.", "person"),
        ("A passenger jet over a passenger train and its passengers", "airplane,train,person"),
        ("Two ladies on motor bikes eat hot dogs.", "person,motorcycle,hot dog"),
        ("The seat of a toilet, and a toilet seat", "toilet,toilet"),
        ("A seat by the DESK", "chair,dining table"),
        ("Policemen's knives, geese, calves and wine glasses", "person,knife,bird,cow,wine glass"),
        ("Blue skies over a man-made, orange-coloured wall", ""),
        ("A teddy bear in a bow tie", "teddy bear,tie"),
    ],
)
def test_objects_are_found_as_the_published_chair_finds_them(caption, named):
    assert ",".join(mention.category for mention in mentions(caption, CATEGORIES)) == named


def test_each_mention_counts_and_a_compound_needs_no_category_of_its_own():
    assert chair(["A dog, a puppy, a hot dog and a man."], [{"person"}], ["person", "dog"]) == 2 / 3


@pytest.fixture
def coco(photo_folder, tmp_path):
    """Twelve photos, each labelled with a dog and a bird, and whose references add a man."""
    images = [{"id": seed, "file_name": f"{seed}.png"} for seed in range(200, 212)]
    categories = [{"id": at, "name": name} for at, name in enumerate(["dog", "bird", "person", "cat", "horse"])]
    objects = [{"image_id": image["id"], "category_id": at} for image in images for at in (0, 0, 1)]
    said = [{"image_id": 200 + at, "caption": f"a man on the {word}"} for at, word in enumerate(tiny.COLOURS * 2)]
    said += [{"image_id": image["id"], "caption": "a man and a dog"} for image in images]
    (tmp_path / "instances.json").write_text(
        json.dumps({"images": images, "categories": categories, "annotations": objects})
    )
    (tmp_path / "captions.json").write_text(json.dumps({"images": images, "annotations": said}))
    return ["--instances", tmp_path / "instances.json", "--references", tmp_path / "captions.json"]


def captions_file(path, captions):
    rows = [(f"{200 + at % 12}.png", caption) for at, caption in enumerate(captions)]
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv(path, index=False)
    return path


def check(*words):
    return CliRunner().invoke(
        app, ["check", *map(str, words), *["--no-claims"] * ("--model" not in words)], catch_exceptions=False
    )


def test_the_figures_are_those_counted_by_hand(coco, photo_folder, tmp_path):
    captions = ["a man on the red dog"] * 9 + ["a <b>cat</b> and a cat and a bird"] * 3
    check(captions_file(photo_folder / "in.csv", captions), "--output", tmp_path / "out", *coco)
    found = json.loads((tmp_path / "out" / "metrics.json").read_text())
    expected = {"chair_s": 3 / 12, "chair_i": 6 / 27, "object_recall": 21 / 36, "words": 7}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["intervals"]["chair_s"]["low"] < 0.25 < found["intervals"]["chair_s"]["high"]

    notes = json.loads(coco[3].read_text())["annotations"]
    references = {at: [note["caption"] for note in notes if note["image_id"] == 200 + at] for at in range(12)}
    plain = {at: [text.replace("<b>cat</b>", "b cat b")] for at, text in enumerate(captions)}
    assert found["cider"] == pytest.approx(Cider().compute_score(references, plain)[0])
    page = tmp_path / "out" / "report.html"
    assert "25.0% name an object" in answer_in(page) and "58% of the photos' objects, in 7.0 words" in answer_in(page)
    assert "&lt;b&gt;<mark>cat</mark>&lt;/b&gt;" in page.read_text()


def test_without_references_their_objects_are_absent_and_it_says_so(coco, photo_folder, tmp_path):
    result = check(captions_file(photo_folder / "in.csv", ["a man"] * 12), "--output", tmp_path / "out", *coco[:2])
    found = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert found["chair_i"] == 1 and "cider" not in found and "no reference captions" in result.output


def test_one_command_goes_from_a_model_to_a_report(coco, blip_folder, photo_folder, tmp_path):
    settings = "--captioner", blip_folder, "--prompt", "there is", "--max-new-tokens", 3, "--dtype", "float32"
    for _ in range(2):  # Its own earlier output may be replaced.
        assert check(photo_folder, "--output", tmp_path / "out", *settings, *coco).exit_code == 0
    written = pd.read_json(tmp_path / "out" / "captions.jsonl", lines=True)
    expected = adapt(*tiny.make(tiny.blip), "there is").caption(list(map(Photo, written.image)), 3)
    assert len(written) == 12 and written.caption.to_list() == expected


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        ("other.png,a dog", [], "does not list the photo other.png"),
        ("200.png,", [], "has no captions"),
        ("200.png,a dog", ["--prompt", "a"], "Name one with --captioner"),
    ],
)
def test_bad_input_is_named(coco, rows, more, message, tmp_path):
    (tmp_path / "in.csv").write_text(f"image,caption\n{rows}\n")
    result = check(tmp_path / "in.csv", "--output", tmp_path / "out", *coco, *more)
    assert result.exit_code == 1 and message in result.output and not (tmp_path / "out").exists()


def test_compare_gives_the_same_figures_with_recall_and_length(command, coco, reward_folder, photo_folder, tmp_path):
    rash = captions_file(photo_folder / "rash.csv", ["a dog and a bird and a cat"] * 12)
    shy = captions_file(photo_folder / "shy.csv", ["a dog"] * 12)
    command("compare", rash, shy, "--model", reward_folder, "--output", tmp_path / "out", *coco)
    figures = json.loads((tmp_path / "out" / "metrics.json").read_text())["captioners"][str(shy)]
    changes = [figures[f"{name}_difference"]["value"] for name in ("chair_s", "chair_i", "object_recall", "words")]
    assert changes == pytest.approx([-1, -1 / 3, -1 / 3, -6])
    page = tmp_path / "out" / "report.html"
    assert "less often" in answer_in(page) and "33% of the objects against 67%, in 2.0 words" in answer_in(page)
    assert "Object recall" in text_of(page)


@pytest.fixture
def oracle(monkeypatch):
    """A claim about a cat is false."""
    monkeypatch.setattr("vqar_reward.load_reward", lambda *_, **__: Oracle())
    return "--model", "oracle"


def test_claims_are_counted_marked_and_written_with_cuts_and_loops_apart(oracle, photo_folder, tmp_path):
    captions = ["A dog runs. A big cat sits."] * 6 + ["A dog runs. A cat is on the"] * 3 + ["A cat sits. " * 4] * 3
    check(captions_file(photo_folder / "in.csv", captions), "--output", tmp_path / "out", *oracle)
    found = json.loads((tmp_path / "out" / "metrics.json").read_text())
    expected = {"true_claims": 9 / 12, "false_claims": 9 / 12, "cut_off": 3 / 12, "loops": 3 / 12}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    page = tmp_path / "out" / "report.html"
    assert answer_in(page).startswith("A caption makes 0.75 [") and "A big <mark>cat</mark> sits." in page.read_text()
    first = load_claims(tmp_path / "out" / "claims.jsonl")[0]
    assert [(one.label, one.phrase) for one in first.claims] == [("true", None), ("false", (18, 21))]


def test_labels_of_some_claims_correct_the_count(oracle, photo_folder, tmp_path):
    pairs = captions_file(photo_folder / "in.csv", [f"A dog runs. A bird has {n} legs." for n in range(24)])
    check(pairs, "--output", tmp_path / "first", *oracle)
    rows = list(map(json.loads, (tmp_path / "first" / "claims.jsonl").read_text().splitlines()))[::2]
    for row in rows:
        row["claims"][1]["label"], row["labeller"] = "false", "people"
    (tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    check(pairs, "--output", tmp_path / "out", "--labels", tmp_path / "labels.jsonl", *oracle)
    found = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert [found["false_claims"], found["uncorrected_false_claims"]] == pytest.approx([1, 0], abs=1e-3)
    assert "corrected by 24 claims labelled by people" in answer_in(tmp_path / "out" / "report.html")


def test_the_corrected_interval_covers_the_truth_though_the_verifier_is_biased(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 150)
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        false = rng.random((50, 4)) < rng.beta(2, 3, (50, 1))
        labels = np.where(rng.random(false.shape) < 0.3, false, np.nan)
        found = corrected_count(list(0.3 * false + rng.uniform(0, 0.2, false.shape)), list(labels), range(50))
        covered.append(found.low < 4 * 0.4 < found.high)
    assert 0.9 <= np.mean(covered) < 0.995


def test_a_pruned_caption_does_not_simply_win(command, oracle, photo_folder, tmp_path):
    whole = captions_file(photo_folder / "whole.csv", ["A dog runs. A man sits. A cat sits."] * 12)
    pruned = captions_file(photo_folder / "pruned.csv", ["A dog runs."] * 12)
    command("compare", whole, pruned, "--output", tmp_path / "out", *oracle)
    said = answer_in(tmp_path / "out" / "report.html")
    assert said.startswith("pruned.csv makes fewer true claims than whole.csv: 1.00 a caption against 2.00.")
    assert "fewer false claims" in said


def test_commands_take_the_tally(command, oracle, photo_folder, tmp_path):
    pairs = captions_file(photo_folder / "in.csv", ["A dog runs."] * 12 + ["A dog runs. A man sits."] * 12)
    command("rerank", pairs, "--by-claims", "--output", tmp_path / "best.csv", *oracle)
    assert set(pd.read_csv(tmp_path / "best.csv").caption) == {"A dog runs. A man sits."}
    assert (
        "Pass --threshold or --top-share"
        in command("filter", pairs, "--by-claims", "--output", tmp_path / "k.csv").output
    )
