"""`compare`: no captioner gains by text that is unfinished, blank or unchecked."""

import pytest
from test_check import captions_file, metrics_in, oracle  # noqa: F401

TOO_LONG = "A cat sits. " + "1" * 5000


@pytest.fixture
def compare(command, oracle, photo_folder, tmp_path):  # noqa: F811
    def run(first, second):
        files = captions_file(photo_folder / "first.csv", first), captions_file(photo_folder / "second.csv", second)
        return command("compare", *files, "--output", tmp_path / "out", *oracle)

    return run


@pytest.mark.parametrize("unfinished", ["a cat driving a fire truck next to a", "A dog runs. A cat flies above it"])
def test_unfinished_text_is_checked(compare, unfinished):
    said = compare(["A dog runs."] * 12, [unfinished] * 12).output
    assert "second.csv makes more false claims than first.csv: 1.00 a caption against 0.00." in said


def test_blank_captions_are_in_no_mean_or_count(compare, tmp_path):
    said = compare(["A cat sits."] * 12, ["A cat sits."] * 10 + ["", "...", " "]).output
    results = metrics_in(tmp_path / "out")
    _, second = results["captioners"].values()
    assert results["photos"] == 10 and second["words"]["value"] == 3
    assert second["false_claims"]["value"] == pytest.approx(1, abs=1e-3)
    assert "The figures of second.csv leave out 3 blank or missing captions." in said


def test_a_count_that_unchecked_captions_could_overturn_is_refused(compare, tmp_path):
    result = compare(["A dog runs."] * 12, ["A dog runs."] * 10 + [TOO_LONG] * 2)
    assert result.exit_code == 1 and "2 of the 12 captions" in result.output and "row 1" in result.output
    assert not (tmp_path / "out" / "metrics.json").exists()


def test_a_lead_that_unchecked_captions_could_reverse_is_no_verdict(compare):
    many = "A cat sits. A cat runs. A cat eats. A cat naps. A cat hops."
    said = compare([f"{many} A cat digs."] * 12, [many] * 11 + [TOO_LONG * 13]).output
    assert "second.csv makes 5.00 false claims a caption, and first.csv 6.00." in said
    assert "could reverse that order" in said and "fewer false" not in said


def test_a_file_of_blank_captions_is_named(compare):
    result = compare(["A dog runs."], ["..."])
    assert result.exit_code == 1 and "second.csv is blank" in result.output
