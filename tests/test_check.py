"""`check`: its counts of claims, and the figures that no reward takes part in."""

import io
import json
import tarfile

import datasets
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
from vqar_reward.evaluation.counting import recorded_errors
from vqar_reward.scorers.estimates import Estimates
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
        ("A stove top oven, stovetop ovens and a stove-top oven", "oven,oven,oven"),
        ("A stove top, oven and a baby, cat and dog", "oven,oven,person,cat,dog"),
    ],
)
def test_objects_are_found_as_the_published_chair_finds_them(caption, named):
    assert ",".join(mention.category for mention in mentions(caption, CATEGORIES)) == named


@pytest.mark.parametrize(
    "compound",
    """motor bike, motor cycle, air plane, traffic light, street light, traffic signal, stop light, fire hydrant,
    stop sign, parking meter, suit case, sports ball, baseball bat, baseball glove, tennis racket, wine glass, hot dog,
    cell phone, mobile phone, teddy bear, hair drier, potted plant, bow tie, laptop computer, stove top oven""".split(
        ","
    ),
)
def test_each_published_compound_is_one_object(compound):
    categories = [*CATEGORIES, "stop sign", "parking meter", "baseball bat", "baseball glove"]
    (mention,) = mentions(compound, categories)
    assert compound[mention.start : mention.end] == compound.strip()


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
    captions = ["a man on the red dog"] * 9 + ["a <x>cat</x> and a cat and a bird"] * 3
    check(captions_file(photo_folder / "in.csv", captions), "--output", tmp_path / "out", *coco)
    found = json.loads((tmp_path / "out" / "metrics.json").read_text())
    expected = {"chair_s": 3 / 12, "chair_i": 6 / 27, "object_recall": 21 / 36, "words": 7}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["intervals"]["chair_s"]["low"] < 0.25 < found["intervals"]["chair_s"]["high"]

    notes = json.loads(coco[3].read_text())["annotations"]
    references = {at: [note["caption"] for note in notes if note["image_id"] == 200 + at] for at in range(12)}
    plain = {at: [text.replace("<x>cat</x>", "x cat x")] for at, text in enumerate(captions)}
    assert found["cider"] == pytest.approx(Cider().compute_score(references, plain)[0])
    page = tmp_path / "out" / "report.html"
    assert "25.0% of the captions name an object" in answer_in(
        page
    ) and "58% of the photos' objects, in 7.0 words" in answer_in(page)
    assert "&lt;x&gt;<mark>cat</mark>&lt;/x&gt;" in page.read_text()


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
    assert f"that {blip_folder} wrote for photos" in answer_in(tmp_path / "out" / "report.html")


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


class ReadingOracle(Oracle):
    def verify(self, photos, claims, progress=False):
        for photo in photos:
            photo.check()
        return super().verify(photos, claims, progress)


@pytest.fixture
def oracle(monkeypatch):
    """A claim about a cat is false."""
    monkeypatch.setattr("vqar_reward.load_reward", lambda *_, **__: ReadingOracle())
    return "--model", "oracle"


def test_claims_are_counted_marked_and_written_with_cuts_and_loops_apart(oracle, photo_folder, tmp_path):
    captions = ["A dog runs. A big cat sits."] * 6 + ["A dog runs. A cat is on the"] * 3 + ["A cat sits. " * 4] * 3
    check(captions_file(photo_folder / "in.csv", captions), "--output", tmp_path / "out", *oracle)
    found = json.loads((tmp_path / "out" / "metrics.json").read_text())
    expected = {"true_claims": 9 / 12, "false_claims": 1, "doubted": 1, "cut_off": 3 / 12, "loops": 3 / 12}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    page = tmp_path / "out" / "report.html"
    said = answer_in(page)
    assert said.startswith("The verifier doubts a claim in 100% of the captions in in.csv. A caption makes 0.75 [")
    assert "1.00 [1.00, 1.00] false ones" in said and "How often this verifier errs is not known" in said
    assert "A big <mark>cat</mark> sits." in page.read_text() and found["verifier_errors"] is None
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


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.mark.parametrize("counts_claims", [True, False])
def test_blank_and_missing_captions_are_in_no_figure(oracle, counts_claims, photo_folder, tmp_path):
    pairs = captions_file(photo_folder / "in.csv", ["A cat sits."] * 10 + ["", "...", " ", None])
    result = check(pairs, "--output", tmp_path / "out", *oracle * counts_claims)
    found = metrics_in(tmp_path / "out")
    assert [found[name] for name in ("captions", "photos", "blank", "words")] == [10, 10, 4, 3]
    assert "10 captions of 10 photos" in result.output and "leaves out 4 blank or missing captions" in result.output
    if counts_claims:
        assert found["false_claims"] == pytest.approx(1, abs=1e-3)


def test_a_few_unchecked_captions_are_left_out_and_listed(oracle, photo_folder, tmp_path):
    (photo_folder / "211.png").unlink()
    check(captions_file(photo_folder / "in.csv", ["A cat sits."] * 12), "--output", tmp_path / "out", *oracle)
    found = metrics_in(tmp_path / "out")
    assert [found[name] for name in ("captions", "photos", "unchecked")] == [11, 11, 1]
    assert found["false_claims"] == pytest.approx(1, abs=1e-3)
    page = text_of(tmp_path / "out" / "report.html")
    assert "over 11 captions of 11 photos" in page and "211.png does not exist" in page


@pytest.mark.parametrize(
    ("caption", "lost", "bounds"), [("A dog runs.", 1, "0.00 to 0.08"), ("A cat sits.", 6, "0.50 to 1.00")]
)
def test_a_count_that_unchecked_captions_could_overturn_is_refused(
    oracle, caption, lost, bounds, photo_folder, tmp_path
):
    arguments = captions_file(photo_folder / "in.csv", [caption] * 12), "--output", tmp_path / "out", *oracle
    check(*arguments)
    for seed in range(200, 200 + lost):
        (photo_folder / f"{seed}.png").unlink()
    result = check(*arguments)
    assert result.exit_code == 1 and f"from {bounds} false claims" in result.output
    assert "200.png does not exist" in result.output and metrics_in(tmp_path / "out")["captions"] == 12


def test_every_doubted_run_of_words_is_written_and_marked(oracle, photo_folder, tmp_path):
    check(captions_file(photo_folder / "in.csv", ["A cat near a cat cat."]), "--output", tmp_path / "out", *oracle)
    (caption,) = load_claims(tmp_path / "out" / "claims.jsonl")
    assert caption.claims[0].phrases == ((2, 5), (13, 20))
    assert "A <mark>cat</mark> near a <mark>cat cat</mark>." in (tmp_path / "out" / "report.html").read_text()


def in_shards(photos, folder):
    """Both shards use the same keys."""
    for number in range(2):
        with tarfile.open(folder / f"{number}.tar", "w") as shard:
            for key, photo in enumerate(photos[number::2]):
                for name, content in {f"{key}.png": photo, f"{key}.txt": b"A dog runs. A cat sits."}.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return folder


def in_a_dataset(photos, folder):
    rows = [{"image": {"bytes": photo, "path": None}, "caption": "A dog runs. A cat sits."} for photo in photos]
    datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).save_to_disk(folder)
    return folder


@pytest.mark.parametrize("packed", [in_shards, in_a_dataset])
def test_claims_about_packed_photos_can_be_read_again(oracle, packed, photo_folder, tmp_path):
    photos = [path.read_bytes() for path in sorted(photo_folder.glob("*.png"))]
    (tmp_path / "packed").mkdir()
    source = packed(photos, tmp_path / "packed")
    check(source, "--output", tmp_path / "out", *oracle)
    claims = tmp_path / "out" / "claims.jsonl"
    assert sorted(caption.photo.content() for caption in load_claims(claims)) == sorted(photos)
    check(source, "--labels", claims, "--output", tmp_path / "corrected", *oracle)
    assert metrics_in(tmp_path / "corrected")["false_claims"] == pytest.approx(1, abs=1e-3)


def test_the_verifiers_errors_come_from_its_provenance(strict, monkeypatch, photo_folder, tmp_path):
    test = {"claims": 1234, "false_marked": {"value": 0.6}, "true_marked": {"value": 0.07}}
    strict.config.provenance["claims"] = [{"model": 50, "people": 0, "test": {"new": test}}]
    monkeypatch.setattr("vqar_reward.load_reward", lambda *_, **__: strict)
    said = check(photo_folder, "--model", "strict", "--output", tmp_path / "out").output
    assert "on 1,234 model-labelled claims, the verifier missed 40% of the false claims and doubted 7% of" in said

    strict.config.provenance["claim_recalibration"] = {}
    assert recorded_errors(strict) is None
    del strict.config.provenance["claim_recalibration"]
    strict.config.provenance["claims"].append({"model": 0, "people": 20})  # taught again, with no test
    assert recorded_errors(strict) is None


def test_the_gallery_by_claims_gives_its_reasons(command, oracle, photo_folder, tmp_path):
    pairs = captions_file(photo_folder / "in.csv", ["A dog runs. A big cat sits. A dog runs."])
    command(
        "score", pairs, "--by-claims", "--output", tmp_path / "out.csv", "--report", tmp_path / "page.html", *oracle
    )
    assert "A big <mark>cat</mark> sits." in (tmp_path / "page.html").read_text()
    why = "It makes 3 claims: 1 true, 1 doubted, 1 said before. The reward doubts \u201ccat\u201d."
    assert why in text_of(tmp_path / "page.html")


def test_the_gallery_of_a_fitted_grade_gives_the_facts(command, oracle, monkeypatch, photo_folder, tmp_path):
    estimates = Estimates(*np.array([[6.0], [3.2], [0.9], [0.25], [1.0]], np.float32))
    monkeypatch.setattr(ReadingOracle, "has_fitted_grade", True)
    monkeypatch.setattr(ReadingOracle, "raw_estimates", lambda *_: estimates)
    outputs = "--output", tmp_path / "out.csv", "--report", tmp_path / "page.html"
    command("score", captions_file(photo_folder / "in.csv", ["A cat sits."]), "--by-claims", *outputs, *oracle)
    assert "3.2 true facts and 0.9 false ones, and 25% of its words are filler" in text_of(tmp_path / "page.html")
