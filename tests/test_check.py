"""`check`, and the figures in it that no reward takes part in."""

import json

import pandas as pd
import pytest
import tiny
from pycocoevalcap.cider.cider import Cider
from test_pages import answer_in, text_of
from typer.testing import CliRunner

from vqar_reward.cli import app
from vqar_reward.data.images import Photo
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
    return CliRunner().invoke(app, ["check", *map(str, words)], catch_exceptions=False)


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
