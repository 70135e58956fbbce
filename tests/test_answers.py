"""Every rater's answer is read, however an export holds it."""

import json

import pandas as pd
import pytest

from vqar_reward import InputError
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
