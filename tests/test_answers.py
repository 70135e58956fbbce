"""Every rater's answer is read, however an export holds it."""

import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from vqar_reward import InputError, load_ratings
from vqar_reward.cli import app
from vqar_reward.cli.options import Grades
from vqar_reward.data.ratings import read_tallies

STUDIO = {"rating_column": "annotations.result.value.choices", "rater_column": "annotations.completed_by"}


@pytest.fixture
def read(tmp_path):
    def read(rows, kind="json", **flags):
        rows = [{"image": f"{at}.jpg", "caption": "a dog"} | row for at, row in enumerate(rows)]
        path = tmp_path / f"ratings.{kind}"
        if kind == "json":
            path.write_text(json.dumps(rows))
        else:
            pd.DataFrame(rows).map(lambda c: json.dumps(c) if isinstance(c, list) else c).to_csv(path, index=False)
        tallies = read_tallies(Grades(**flags).source(path))
        return list(tallies[["rater", "yes", "no"]].itertuples(index=False, name=None))

    return read


def task(**choices):
    """As Label Studio exports it. Each rater has a choice for each question."""
    results = {rater: [{"value": {"choices": [one]}} for one in own.split()] for rater, own in choices.items()}
    return {"annotations": [{"completed_by": rater, "result": result} for rater, result in results.items()]}


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_each_answer_in_a_list_stays_with_its_rater(read, kind, caplog):
    tasks = [task(), task(ann="Yes", bob="No", cy="No"), task(ann="", cy="Yes")]
    assert read(tasks, kind, **STUDIO) == [("ann", 1, 0), ("bob", 0, 1), ("cy", 0, 1), ("cy", 1, 0)]
    assert "left out 2" in caplog.text


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_a_cell_may_list_votes_or_grades(read, kind):
    assert read([{"vote": ["yes", "no"], "rater": ["ann", "bob"]}], kind) == [("ann", 1, 0), ("bob", 0, 1)]
    assert read([{"rating": [5, 2]}], kind, rating_scale=(1, 5)) == [("", 1, 0), ("", 0.25, 0.75)]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (task(ann="Yes No"), {"rating_column": STUDIO["rating_column"]}, "within one answer.*by its number"),
        ({"vote": ["yes", "no"], "rater": "ann"}, {}, "2 ratings, and `rater` names 1"),
        ({"caption": ["a dog", "a cat"], "vote": ["yes", "no"]}, {}, "several captions and several ratings"),
        (task(ann="Yes"), {"rating_column": "annotations.choices"}, "no 'annotations.choices' column"),
        (task(ann="Yes"), STUDIO | {"rater_column": "annotations.by"}, "no 'annotations.by' column"),
    ],
)
def test_answers_that_cannot_be_told_apart_or_found_are_refused(read, row, flags, message):
    with pytest.raises(InputError, match=message):
        read([row], **flags)


def test_a_number_picks_a_question_and_one_that_picks_a_rater_gets_a_notice(read, caplog):
    tasks = [task(ann="No Yes", bob="Yes No")]
    assert read(tasks, rating_column="annotations.result.1.value.choices") == [("", 1, 0), ("", 0, 1)]
    assert not caplog.text
    assert read(tasks, rating_column="annotations.0.result.1.value.choices") == [("", 1, 0)]
    assert "pass annotations.result.1.value.choices" in caplog.text


def test_votes_in_other_words_are_read_by_the_flags_that_the_message_gives(tmp_path):
    (tmp_path / "votes.tsv").write_text("image\tcaption\tOUTPUT:result\na.jpg\ta dog\tOK\nb.jpg\ta cat\tBAD\n")
    words = ["aggregate", "--ratings", str(tmp_path / "votes.tsv"), "--output", str(tmp_path / "out")]
    words += ["--rating-column", "OUTPUT:result"]
    message = CliRunner().invoke(app, words).stderr
    assert "--yes-word" in message and "--no-word" in message and "--rating-scale" not in message
    assert CliRunner().invoke(app, [*words, "--yes-word", "ok", "--no-word", "bad"]).exit_code == 0
    assert load_ratings(tmp_path / "out" / "all.jsonl").rating.to_list() == [1, 0]


@pytest.mark.parametrize(("yes", "no"), [("No", "Yes"), ("+", "-"), ("None", "Some"), (1.0, 2.0)])
def test_named_words_come_before_their_usual_meanings(read, yes, no):
    rows = [{"vote": vote} for vote in (yes, no, "Fine", "404", None)]
    words = {"yes_word": [str(yes).removesuffix(".0"), "fine"], "no_word": [str(no)], "skip_word": ["404"]}
    assert read(rows, **words) == [("", 1, 0), ("", 0, 1), ("", 1, 0), ("", 0, 0)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ({}, "the vote is 'OK'.*--yes-word"),
        ({"yes_word": ["OK"]}, "both --yes-word and --no-word"),
        ({"yes_word": ["OK"], "no_word": ["ok"]}, "two votes"),
        ({"yes_word": ["OK"], "no_word": ["BAD"]}, "the vote is 'yes'. Name it too"),
    ],
)
def test_words_that_leave_a_vote_unclear_are_refused(read, words, message):
    with pytest.raises(InputError, match=message):
        read([{"vote": "OK"}, {"vote": "yes"}], **words)
