"""What `aggregate` says of how far raters agree. Every answer is scripted."""

import math
import shlex

import krippendorff
import numpy as np
import pytest
from test_pages import answer_in, table
from typer.testing import CliRunner

from vqar_reward import aggregate
from vqar_reward.cli import app
from vqar_reward.data.sources import Source


def aggregate_grades(grades, folder):
    """Of a row for each rater and a column for each caption."""
    rows = [("0.png", f"caption {n}", f"r{rater}", grade) for (rater, n), grade in np.ndenumerate(grades)]
    graded = table(folder / "grades.csv", rows, "image caption rater rating")
    return aggregate(Source(graded, rating_scale=(1, 7)), folder / "out")


def test_grades_have_the_interval_alpha_of_the_krippendorff_package(tmp_path):
    rng = np.random.default_rng(0)
    grades = rng.integers(2, 7, 30) + rng.integers(-1, 2, (3, 30)).astype(float)
    grades[1:, :4] = np.nan
    results = aggregate_grades(grades, tmp_path)
    assert results["alpha"] == pytest.approx(krippendorff.alpha(grades, level_of_measurement="interval"))
    assert results["shared"] == 26 and "Krippendorff's alpha is" in answer_in(tmp_path / "out" / "report.html")
    assert {name: row["answers"] for name, row in results["raters"].items()} == {"r0": 30, "r1": 26, "r2": 26}


def test_grades_that_never_differ_have_no_alpha(tmp_path):
    results = aggregate_grades(np.full((3, 12), 3), tmp_path)
    assert math.isnan(results["alpha"]) and results["shared"] == 12


def test_following_the_advice_leaves_out_every_rater_who_disagrees(tmp_path):
    scripts = {f"careful {n}": bool for n in range(4)} | {"con trary": lambda good: not good, "lazy": lambda _: False}
    rows = [("0.png", f"c{n}", name, vote(n < 6)) for n in range(60) for name, vote in scripts.items()]
    votes = table(tmp_path / "r.csv", rows, "image caption rater vote")
    words = ["aggregate", "--ratings", str(votes), "--output", str(tmp_path / "out")]
    advice = CliRunner().invoke(app, words).stdout.partition("leave those votes out with ")[2].partition(".\n")[0]
    assert "alpha: 1.000" in CliRunner().invoke(app, [*words, *shlex.split(advice)]).stdout
