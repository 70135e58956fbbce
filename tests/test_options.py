"""An option that takes one value never drops another."""

import pytest
from typer.testing import CliRunner

from vqar_reward.cli import app


@pytest.fixture
def errors_of(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda words: CliRunner().invoke(app, words.split()).stderr


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("score pairs.csv --model a --model=b --output out.csv", "--model"),
        ("train --ratings a.csv --ratings b.csv --output out", "--ratings"),
        ("aggregate --ratings a.csv --output out --rating-scale 1 5 --rating-scale 0 1", "--rating-scale"),
        ("serve --form --no-form --model absent", "--form or --no-form"),
    ],
)
def test_two_values_are_refused(errors_of, words, flag):
    assert f"{flag} takes one value, and got 2" in errors_of(words)


def test_a_repeatable_option_and_the_same_value_twice_are_taken(errors_of):
    words = "aggregate --ratings absent.csv --ratings absent.csv --drop-rater a --drop-rater b --output out"
    assert "There is no table at absent.csv" in errors_of(words)
