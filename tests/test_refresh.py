"""From candidates through scripted votes to a refreshed reward."""

import json
import math
import re
from pathlib import Path

import krippendorff
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText
from typer.testing import CliRunner

from vqar_reward import InputError, VQARReward, aggregate, load_ratings
from vqar_reward.apps.rating import rating_server as server
from vqar_reward.apps.rating.reliability import krippendorff_alpha
from vqar_reward.cli import app
from vqar_reward.data.images import Photo
from vqar_reward.data.store import Store
from vqar_reward.fitting.stages import _rated
from vqar_trainers import candidates, ppo
from vqar_trainers.runs import demo
from vqar_trainers.runs.people import PersonDetector


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        tiny.picture(seed).save(f"{seed}.png")


def save(name, columns, rows):
    pd.DataFrame(rows, columns=columns.split()).to_csv(name, index=False)
    return name


@given(st.integers(2, 3), st.lists(st.tuples(*[st.integers(0, 5)] * 3), max_size=20))
def test_alpha_equals_the_krippendorff_packages(answers, counts):
    counts = np.array([(2, 1, 0), *counts])[:, :answers]
    expected = krippendorff.alpha(value_counts=counts, level_of_measurement="nominal")
    assert krippendorff_alpha(*counts.T) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("columns", "cells"), [("vote", [["yes"], ["no"]]), ("rating", [[0.5], [0.25]]), ("yes no", [[3, 0], [2, 0]])]
)
def test_what_the_ratings_cannot_support_is_not_available(tmp_path, columns, cells):
    rows = [["0.png", caption, *row] for caption, row in zip("ab", cells, strict=True)]
    results = aggregate(save("ratings.csv", f"image caption {columns}", rows), "out")
    assert math.isnan(results["alpha"]) and math.isnan(results["retest"]["mean"]) and not results["raters"]
    assert "not available" in (tmp_path / "out" / "report.html").read_text()
    splits = [path for path in tmp_path.glob("out/[td]*.jsonl") if path.stat().st_size]
    assert [load_ratings(path).rating.to_list() for path in splits] == [load_ratings("ratings.csv").rating.to_list()]


def test_retest_matches_pairs_and_skipped_ones_are_dropped():
    first = [["0.png", "A dog.", 3, 1, 2], ["1.png", "a cat", 0, 4, 0], ["2.png", "a cow", 4, 0, 3]]
    second = [["1.png", "a cat", 0.5], ["0.png", "a dog", 0.5], ["2.png", "a cow", 1]]
    again = save("second.csv", "image caption rating", second)
    results = aggregate(save("first.csv", "image caption yes no Skips", first), "out", retest=again)
    expected = {"pairs": 2, "mean": -0.125, "std": np.std([0.25, -0.5], ddof=1), "within_0.25": 0.5}
    assert results["retest"] == pytest.approx(expected) and results["dropped_pairs"] == 1
    assert {rating: count for rating, count in results["histogram"].items() if count} == {"0/8": 1, "6/8": 1}


def test_raters_who_contradict_the_rest_or_always_say_no_are_named():
    scripts = {f"careful {n}": bool for n in range(4)} | {"contrary": lambda good: not good, "lazy": lambda _: False}
    rows = [["0.png", f"c{n}", name, vote(n < 6)] for n in range(60) for name, vote in scripts.items()]
    table = save("all.csv", "image caption rater vote", rows)
    raters = aggregate(table, "out")["raters"]
    assert {name: row["agreement"] for name, row in raters.items() if row["disagrees"]} == {"contrary": 0, "lazy": 0.5}
    assert aggregate(table, "out", drop_raters=["contrary", "lazy"])["alpha"] == 1


def test_a_rater_counts_once_for_a_caption_however_it_is_spelt():
    rows = [
        ["0.png", "A dog.", "first", "no"],
        ["0.png", "a dog", "first", "yes"],
        ["0.png", "a  dog", "second", "yes"],
    ]
    rated = load_ratings(save("all.csv", "image caption rater vote", rows))
    assert rated[["caption", "rating", "votes"]].values.tolist() == [["A dog.", 1, 2]]


def test_photos_with_no_file_are_counted_and_keep_their_ratings(caplog):
    rows = [[image, caption, "yes"] for image in ("0.png", "gone.png", "lost.png") for caption in ("a dog", "a cat")]
    results = aggregate(save("all.csv", "image caption vote", rows), "out")
    assert (results["missing_photos"], results["pairs"]) == (2, 6)
    for text in (caplog.text, Path("out/report.html").read_text()):
        assert "No file was found for 2 photos, such as gone.png" in text


def test_aggregate_never_replaces_its_input():
    Path("all.jsonl").write_text('{"image": "0.png", "caption": "a dog", "vote": "yes"}')
    with pytest.raises(InputError, match="is an input"):
        aggregate("all.jsonl", ".")


def test_training_can_round_to_eighths(reward):
    ratings = load_ratings(save("ratings.csv", "image caption yes no", [["0.png", "a", 1, 2], ["0.png", "b", 9, 1]]))
    assert _rated(reward, ratings, eighths=True).ratings.tolist() == [3 / 8, 7 / 8]


def test_compare_gives_the_human_win_rate(command, reward_folder, tmp_path):
    old, new = (save(f"{w}.csv", "image caption", [[f"{n}.png", f"A {w}."] for n in range(4)]) for w in ("cat", "dog"))
    shares = {"a cat": [0, 0.5, 0.25, 1], "a dog": [1, 0.5, 0.5]}
    rows = [[f"{n}.png", caption, share] for caption, row in shares.items() for n, share in enumerate(row)]
    ratings = save("ratings.csv", "image caption rating", rows)
    assert (
        command("compare", old, new, "--ratings", ratings, "--output", "out", "--model", reward_folder).exit_code == 0
    )
    figures = json.loads((tmp_path / "out" / "metrics.json").read_text())["captioners"][new]
    assert (figures["human_win_rate"]["value"], figures["rated_photos"]) == (pytest.approx(2.5 / 3), 3)


def test_candidates_are_distinct_and_name_every_source(blip_folder, photo_folder, monkeypatch):
    model = AutoModelForImageTextToText.from_pretrained(blip_folder)
    get_peft_model(model, LoraConfig(target_modules=["query"])).save_pretrained("adapter")  # It changes nothing yet.
    monkeypatch.setattr(candidates, "PersonDetector", lambda device: lambda photo: "20" in photo.name[-7:-5])
    words = f"--dataset_name {photo_folder} --model_name_or_path {blip_folder} adapter --no_people --output out.csv"
    candidates.main([*words.split(), "--num_samples", "3"])  # One alone may be empty, and is then left out.
    table = pd.read_csv("out.csv")
    assert not table.duplicated(["image", "caption"]).any() and table.image.nunique() == 2
    assert table.source.str.contains(f"{blip_folder}: greedy.*adapter: greedy").sum() == 2
    assert table.source.str.contains("adapter: beam").sum() == 2
    assert table.image[table.source.str.contains("adapter: sampled")].nunique() == 2


def test_the_real_detector_tells_an_astronaut_from_a_cat():
    shows_person = PersonDetector(torch.device("cpu"))
    assert [shows_person(Photo(demo.PHOTOS / name)) for name in ("astronaut.png", "chelsea.png")] == [True, False]


def test_the_whole_loop_with_scripted_votes(command, monkeypatch, blip_folder, reward_folder, reward, other_ratings):
    photos = other_ratings.parent
    tuning = f"--dataset_name {photos} --max_steps 2 --num_generations 2 --max_completion_length 6 --eval_photos 4"
    ppo.main(f"{tuning} --model_name_or_path {blip_folder} --reward_name_or_path {reward_folder}".split())
    candidates.main(f"--dataset_name {photos} --model_name_or_path runs/ppo --output candidates.jsonl".split())

    class ScriptedRaters:
        """Stands in for the listening server. Says yes to the half of the pairs that the first reward prefers."""

        def __init__(self, app, host, port):
            self.client = app.test_client()

        def run(self):
            table = pd.concat(pd.read_json(path, lines=True) for path in sources)
            middle, store = np.median(reward.logits(table.image, table.caption)), Store(votes)
            for rater in ("script 1", "script 2"):
                while found := re.search(r"photo/([\w-]+)", self.client.get("/", query_string={"rater": rater}).text):
                    good = reward.logits(store.photo(found[1]), store.turn(rater, 2).caption)[0] > middle
                    self.client.post(
                        "/vote", data={"rater": rater, "ticket": found[1], "vote": "yes" if good else "no"}
                    )

    sources, votes = ["candidates.jsonl", "runs/ppo/samples.jsonl"], Path("votes.sqlite")
    monkeypatch.setattr(server, "make_server", ScriptedRaters)
    model = ["--model", reward_folder]
    assert (
        command("rate", *sources, "--output", votes, "--votes-per-pair", 2, "--uncertain-first", *model).exit_code == 0
    )
    assert "alpha: 1.000" in CliRunner().invoke(app, f"aggregate --ratings {votes} --output rated").output
    exported = pd.read_csv("rated/votes.csv")
    assert exported.source.str.contains("samples.jsonl, step 2").any()
    pd.testing.assert_frame_equal(load_ratings("rated/votes.csv"), load_ratings(votes))

    assert command("calibrate", "--ratings", "rated/train.jsonl", "--output", "calibrated", *model).exit_code == 0
    small = "--members 2 --hidden-size 8 --epochs 1 --negatives 20".split()
    assert command("train", "--ratings", votes, "--output", "refreshed", *model, *small).exit_code == 0
    assert VQARReward.from_pretrained("refreshed").config.provenance["test"]["new"]["auc"] > 0.7
    words = "evaluate --ratings rated/test.jsonl --model refreshed --perturbed 0 --output evaluation"
    assert command(*words.split()).exit_code == 0
    again = "--model_name_or_path runs/ppo --reward_name_or_path refreshed --heldout_ratings rated/test.jsonl"
    ppo.main(f"{tuning} {again} --output_dir runs/again".split())
    assert pd.read_json("runs/again/metrics.jsonl", lines=True)["heldout/spearman"].min() > 0.3
