"""Marks on false words and choices between captions, from the page to what reads them. Every answer is scripted."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from test_choosing import Oracle
from test_pages import answer_in, table
from typer.testing import CliRunner

from vqar_reward import InputError, VQARReward, aggregate, load_claims, load_ratings
from vqar_reward.apps.rating import queue
from vqar_reward.apps.rating import rating_server as server
from vqar_reward.apps.rating.marks import label_claims, markable_words
from vqar_reward.cli import app
from vqar_reward.data.choices import load_choices
from vqar_reward.data.ratings import task_of
from vqar_reward.data.sources import Source
from vqar_reward.fitting.fit_heads import choice_loss


@pytest.fixture
def study(monkeypatch, tmp_path):
    """Start `rate`, and have each of `raters` turn every page into a form."""

    def run(task, files, raters):
        def serve(page_app):
            client = page_app.test_client()
            for rater, fill in raters.items():
                while ticket := re.search(r"photo/([\w-]+)", page := client.get(f"/?rater={rater}").text):
                    answered = client.post("/vote", data={"rater": rater, "ticket": ticket[1], **fill(page)})
                    assert "notice" not in answered.location

        monkeypatch.setattr(server, "make_server", lambda page_app, *_: SimpleNamespace(run=lambda: serve(page_app)))
        words = ["rate", *files, "--task", task, "--output", tmp_path / "votes.sqlite"]
        assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0
        return tmp_path / "votes.sqlite"

    return run


def marks(*false):
    def fill(page):
        marked = [at for at, word in re.findall(r'name="word" value="(\d+)">([^<]+)', page) if word in false]
        return {"vote": "false" if marked else "true", "word": marked}

    return fill


def sides(page):
    return re.findall(r'<p dir="ltr">([^<]+)', page)


def prefers(word):
    return lambda page: {"vote": "a" if word in sides(page)[0] else "b"}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("The boys' T-shirts, wet.", ["The", "boys'", "T-shirts", "wet"]),
        ("कुत्ता दौड़ता है", ["कुत्ता", "दौड़ता", "है"]),
        ("一只狗。", ["一只", "狗"]),
    ],
)
def test_a_word_is_marked_whole(caption, expected):
    assert [caption[start:end] for start, end in markable_words(caption)] == expected


def test_labels_follow_the_majority():
    caption = "A big red dog runs. A cat sits. A man walks. A man walks."
    big, red, dog, cat = (re.search(word, caption).span() for word in ("big", "red", "dog", "cat"))
    labelled = label_claims(caption, [[red, dog, cat], [big, red, dog], [red, cat], []])
    assert [one[1:] for one in labelled] == [("false", ((6, 13),)), ("unsure", ()), ("true", ()), ("repeat", ())]


def test_every_run_of_marked_words_is_kept(study, photo_folder, tmp_path):
    captions = table(photo_folder / "in.csv", [("200.png", "A man sits. A red dog has two hats.")])
    aggregate(study("claims", [captions], {"ann": marks("red", "two", "hats")}), tmp_path / "rated")
    written = json.loads((tmp_path / "rated" / "all.jsonl").read_text())["claims"][1]
    assert (written["phrases"], written["phrase"]) == ([[14, 17], [26, 34]], [26, 34])
    assert load_claims(tmp_path / "rated" / "all.jsonl")[0].claims[1].phrases == ((14, 17), (26, 34))


def test_the_exported_marks_give_the_same_labels_again(study, photo_folder, tmp_path):
    texts = ["    A red dog has two hats.", "- A dog runs.\n- A red cat sits.", "A bird."]
    rows = [json.dumps({"image": f"{200 + n}.png", "caption": text}) for n, text in enumerate(texts)]
    (photo_folder / "in.jsonl").write_text("\n".join(rows))
    raters = {"ann": lambda _: {"vote": "skip"}, "bo": marks("red", "two"), "cy": marks("red", "two")}
    first = aggregate(study("claims", [photo_folder / "in.jsonl"], raters), tmp_path / "first")
    again = aggregate(tmp_path / "first" / "votes.csv", tmp_path / "again")
    assert [again[key] for key in ("task", "splits", "alpha")] == ["claims", first["splits"], 1]
    false = [
        one.caption[start:end]
        for one in load_claims(tmp_path / "again" / "all.jsonl")
        for claim in one.claims
        for start, end in claim.phrases
    ]
    assert sorted(false) == ["red", "red", "two"]
    assert (tmp_path / "again" / "all.jsonl").read_text() == (tmp_path / "first" / "all.jsonl").read_text()


@pytest.mark.parametrize(
    ("vote", "message"),
    [("yes", "the vote is 'yes'"), *((marks, "not on one word") for marks in ("[[3, 7]]", "[[6, 12]]", "[[3, 5]]"))],
)
def test_a_table_of_marks_that_was_spoilt_is_refused(photo_folder, tmp_path, vote, message):
    rows = [("200.png", "A red dog", "ann", "[[2, 5]]"), ("200.png", "A red dog", "bo", vote)]
    with pytest.raises(InputError, match=message):
        aggregate(table(photo_folder / "votes.csv", rows, "image caption rater vote"), tmp_path / "out")


@pytest.mark.parametrize(
    ("votes", "task"),
    [
        (["skip", "[]", "[[2, 5]]"], "claims"),
        (["[]"], "claims"),
        (["[]", '["yes", "no"]'], "votes"),
        (["skip"], "votes"),
    ],
)
def test_a_table_of_marks_is_known_by_its_votes(photo_folder, votes, task):
    rows = [("200.png", "A red dog", vote) for vote in votes]
    assert task_of(Source(table(photo_folder / "votes.csv", rows, "image caption vote"))) == task


def test_marks_correct_the_count_of_check(study, photo_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("vqar_reward.load_reward", lambda *_, **__: Oracle())
    captions = [(f"{n}.png", f"The boys'  DOG runs.\nA Bird has {n} legs.") for n in range(200, 212)]
    check = ["check", str(table(photo_folder / "in.csv", captions)), "--output"]
    CliRunner().invoke(app, [*check, str(tmp_path / "first")])
    raters = {"ann": marks("Bird"), "bo": marks("Bird", "legs"), "cy": marks()}
    votes = study("claims", [tmp_path / "first" / "claims.jsonl"], raters)

    results = aggregate(votes, tmp_path / "rated")
    # Twelve claims split two to one and twelve are unanimous: 24 of the 72 votes say false.
    assert results["alpha"] == pytest.approx(1 - (12 * 2 * 1 / 2) / (24 * 48 / 71))
    assert answer_in(tmp_path / "rated" / "report.html").startswith("Raters found 12 of 24 claims false")
    labelled = load_claims(tmp_path / "rated" / "all.jsonl")
    assert {(one.labeller, one.caption[slice(*one.claims[1].phrase)]) for one in labelled} == {("people", "Bird")}
    CliRunner().invoke(app, [*check, str(tmp_path / "out"), "--labels", str(tmp_path / "rated" / "all.jsonl")])
    found = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert [found["labelled_claims"], found["false_claims"]] == pytest.approx([24, 1], abs=1e-3)
    with pytest.raises(InputError, match="Run `aggregate` on it"):
        load_ratings(votes)


def test_captions_meet_those_of_other_files_and_every_photo_comes_before_any_comes_again(photo_folder):
    old = table(photo_folder / "old.csv", [(f"{n}.png", text) for n in (200, 201) for text in ("a cat", "a cow")])
    new = table(photo_folder / "new.csv", [(f"{n}.png", "a dog") for n in (200, 201, 202)])
    pairs = sorted(queue.read_pairs([Source(old), Source(new)], "pairs"), key=lambda pair: pair.place)
    assert [pair.rival for pair in pairs] == ["a dog"] * 4 and pairs[0].image != pairs[1].image
    with pytest.raises(InputError, match="two different captions"):
        queue.read_pairs([Source(new)], "pairs")


def test_choices_give_the_win_rate_whichever_side_a_caption_had(study, command, reward_folder, photo_folder, tmp_path):
    files = [
        table(photo_folder / f"{w}.csv", [(f"{n}.png", f"A {w}.") for n in range(200, 212)]) for w in ("cat", "dog")
    ]
    on_the_left = []

    def undecided(page):
        on_the_left.append(sides(page)[0])
        return {"vote": "tie"}

    votes = study("pairs", files, {"ann": prefers("dog"), "bo": prefers("dog"), "cy": undecided})
    assert set(on_the_left) == {"a cat", "a dog"}
    command("compare", *files, "--ratings", votes, "--model", reward_folder, "--output", tmp_path / "out")
    expected = "By people's choices, dog.csv beats cat.csv: dog.csv has a win rate of 83% on 12 photos."
    assert expected in answer_in(tmp_path / "out" / "report.html")
    aggregate(votes, tmp_path / "rated")
    for export in ("all.jsonl", "votes.csv"):
        pd.testing.assert_frame_equal(load_choices(tmp_path / "rated" / export), load_choices(votes))
    assert aggregate(votes, tmp_path / "rated", drop_raters=["cy"])["alpha"] == 1
    with pytest.raises(InputError, match="as --choices"):
        load_ratings(votes)


def test_the_loss_of_a_choice_by_a_worked_example():
    logits, shares = torch.tensor([[np.log(3), 5.0], [0.0, 5.0]]), torch.tensor([1.0, 0.5], dtype=torch.float64)
    assert choice_loss(logits, shares, torch.ones(2)).item() == pytest.approx(-(np.log(3 / 4) + np.log(1 / 2)) / 2)


@pytest.mark.parametrize("with_ratings", [False, True])
def test_train_learns_a_taste_from_choices(
    command, reward, reward_folder, ratings, other_ratings, tmp_path, with_ratings
):
    """The toy raters disliked cats, and these people choose them."""
    photos = sorted(other_ratings.parent.glob("*.png"))
    captions = [f"a {colour} {{}} runs on the grass" for colour in tiny.COLOURS[:2]]
    rows = [(photo, text.format("cat"), text.format("dog"), "caption") for photo in photos for text in captions]
    choices = table(tmp_path / "choices.csv", rows, "image caption rival vote")
    more = [
        "--ratings",
        ratings,
        *"--members 2 --hidden-size 8 --negatives 0 --ranking-weight 5".split(),
    ] * with_ratings
    words = "--choices", choices, "--model", reward_folder, "--epochs", 2, "--learning-rate", 0.02, *more
    assert command("train", *words, "--output", tmp_path / "new").exit_code == 0

    new, held_out = VQARReward.from_pretrained(tmp_path / "new", dtype="float32"), load_choices(choices)
    held_out = held_out[held_out.split == "test"]

    def accuracy(scorer):
        lead = scorer.logits(held_out.image, held_out.caption) - scorer.logits(held_out.image, held_out.rival)
        return ((lead > 0) == (held_out.share > 0.5)).mean()

    assert accuracy(new) > accuracy(reward) + 0.3
    assert new.config.provenance["choices"]["test"]["new"] == {"pairs": len(held_out), "accuracy": accuracy(new)}


@pytest.mark.parametrize(
    ("vote", "more", "message"),
    [
        ("left", [], "Use one of caption, rival, tie, skip"),
        ("tie", [], "No choice in the train split has a winner"),
        ("rival", ["--members", 2], "Other settings need --ratings"),
    ],
)
def test_choices_that_cannot_teach_are_refused(command, reward_folder, photo_folder, tmp_path, vote, more, message):
    choices = table(photo_folder / "choices.csv", [("200.png", "a dog", "a cat", vote)], "image caption rival vote")
    result = command("train", "--choices", choices, "--model", reward_folder, "--output", tmp_path / "new", *more)
    assert message in result.output and not (tmp_path / "new").exists()
