"""Each report opens with its answer, and can be read on a phone."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
import tiny

from vqar_reward import aggregate, evaluate
from vqar_reward.report.document import show
from vqar_reward.stats import intervals


def text_of(path):
    return html.unescape(re.sub(r"<[^>]+>", " ", path.read_text().partition("</style>")[2]))


def answer_in(path):
    return html.unescape(re.search(r'class="answer">(.*?)</p>', path.read_text())[1])


def table(path, rows, columns="image caption"):
    pd.DataFrame(rows, columns=columns.split()).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("photos", [10, 25])
def test_intervals_hold_their_level_when_there_is_no_effect(photos, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 300)
    draws = np.random.default_rng(0).normal(size=(photos, 600))
    found = intervals.compare_means(dict(enumerate(draws.T)), range(photos))
    assert 0.025 < np.mean([found[at].low > 0 or found[at].high < 0 for at in range(600)]) < 0.075


def test_a_few_photos_are_too_few_to_tell():
    assert show(intervals.mean_interval(np.array([1.0, 2.0, 1.5, 1.5]))) == "1.500 [too few to tell]"


def test_equal_shares_of_yes_tie(command, reward_folder, photo_folder, tmp_path):
    yes = {"a dog": 0, "a cat": 3, "a man": 1, "a bird": 2}
    rated = table(photo_folder / "r.csv", [("200.png", t, n, 5 - n) for t, n in yes.items()], "image caption yes no")
    sides = [table(photo_folder / f"{at}.csv", [("200.png", text) for text in [*yes][at:][:2]]) for at in (0, 2)]
    command("compare", *sides, "--ratings", rated, "--model", reward_folder, "--output", tmp_path / "out")
    figures = json.loads((tmp_path / "out" / "metrics.json").read_text())["captioners"][str(sides[1])]
    assert figures["human_win_rate"]["value"] == 0.5
    assert "neither 2.csv nor 0.csv clearly wins" in answer_in(tmp_path / "out" / "report.html")
    assert all(caption in text_of(tmp_path / "out" / "report.html") for caption in yes)


def test_compare_names_the_winner_and_the_photos_left_out(command, reward, reward_folder, photo_folder, tmp_path):
    ranked = {path.name: reward.rank(path, list(map(tiny.sentence, range(9)))) for path in photo_folder.glob("*.png")}
    worst = table(photo_folder / "worst.csv", [(name, own[-1]["caption"]) for name, own in ranked.items()])
    best = table(photo_folder / "best.csv", [(name, own[0]["caption"]) for name, own in ranked.items()][2:])
    command("compare", worst, best, "--model", reward_folder, "--output", tmp_path / "out")
    said = answer_in(tmp_path / "out" / "report.html")
    assert "best.csv beats worst.csv on 10 photos" in said and "leaves out 2 photos" in said
    assert "best.csv lacks 2" in text_of(tmp_path / "out" / "report.html")


def test_the_gallery_gives_reasons_failures_and_what_was_kept(command, reward_folder, photo_folder, tmp_path):
    texts = ["a red dog runs on the", "a red dog a red dog a red dog a red dog", "a red dog runs on the grass"]
    pairs = table(photo_folder / "in.csv", [*(("200.png", text) for text in texts), ("gone.png", "a dog")])
    outputs = "--output", tmp_path / "out.csv", "--report", tmp_path / "page.html"
    command("filter", pairs, "--top-share", 0.3, "--model", reward_folder, *outputs)
    page = text_of(tmp_path / "page.html")
    expected = ["middle of a phrase", "repeats itself", "200.png", "gone.png does not exist", ", kept", ", not kept"]
    assert [words for words in expected if words not in page] == [] and "kept 1 row," in answer_in(
        tmp_path / "page.html"
    )


def test_aggregate_warns_of_chance_agreement_and_empty_splits(tmp_path, caplog):
    rated = table(tmp_path / "r.csv", [("0.png", f"caption {n}", 2, 2) for n in range(4)], "image caption yes no")
    aggregate(rated, tmp_path / "out")
    page = text_of(tmp_path / "out" / "report.html")
    assert all(words in place for words in ("by chance", "No photo falls in") for place in (page, caplog.text))
    assert "Not available: the split is empty" in page


def test_the_report_of_a_run_that_alarmed(run_with_report, other_ratings, monkeypatch):
    script = iter([tiny.sentence, lambda _: "a dog a dog a dog a dog", lambda n: f"{tiny.sentence(n)} on the"])

    def scripted(trainer, captioner, photos):
        return list(map(next(script), range(len(photos))))

    monkeypatch.setattr("vqar_trainers.monitor.callback.greedy_captions", scripted)
    monkeypatch.setattr("vqar_trainers.monitor.alarm.MIN_PHOTOS", 10)
    page = run_with_report(dataset_name=other_ratings, heldout_ratings=other_ratings) / "report.html"
    said, text = answer_in(page), text_of(page)
    assert "CIDEr" in said and "At the last step the alarm sounded" in said and re.search(r"rho of 0\.\d\d", text)
    assert re.search(r"step 2\. Captions that repeat a phrase rose.*step 4\. Captions that stop mid-phrase", text, re.S)


def test_a_report_fits_a_phone_and_its_thresholds_are_right(reward, other_ratings, browser, tmp_path):
    reward.name_or_path = "/a/long/path" * 20
    evaluate(reward, other_ratings, tmp_path / "out", perturbed=0)
    rated = pd.read_csv(other_ratings)
    kept = reward.score([other_ratings.parent / name for name in rated.image], rated.caption) >= 0.5
    good = rated.yes > rated.no
    row = f"--threshold 0.5 0.500 {good[kept].mean():.3f} {kept[good].mean():.3f} {kept.mean():.3f}"
    assert row in " ".join(text_of(tmp_path / "out" / "report.html").split())

    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") == 390
    shrinkage = "return [...document.querySelectorAll('.charts img')].map(chart => chart.width / chart.naturalWidth)"
    assert min(browser.execute_script(shrinkage)) > 0.95
