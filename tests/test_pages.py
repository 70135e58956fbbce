"""Each report opens with its answer, and can be read on a phone."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
import tiny
from test_monitor import PROBES, is_short
from test_ppo import trainer_for

from vqar_reward import aggregate, evaluate
from vqar_reward.data.images import Photo
from vqar_reward.evaluation.evaluation_report import answer
from vqar_reward.report.document import Card, Report, show
from vqar_reward.stats import intervals
from vqar_trainers import RewardMonitor
from vqar_trainers.monitor.run_report import _fallen_rho, _outcome

RIGHTMOST_CELL = "return Math.max(...[...document.querySelectorAll('td')].map(td => td.getBoundingClientRect().right))"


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
    found = map(intervals.mean_interval, draws.T)
    assert 0.025 < np.mean([interval.low > 0 or interval.high < 0 for interval in found]) < 0.075


def test_a_few_photos_are_too_few_to_tell():
    assert show(intervals.mean_interval(np.array([1.0, 2.0, 1.5, 1.5]))) == "1.500 [too few to tell]"


def test_equal_shares_of_yes_tie(command, reward_folder, photo_folder, tmp_path):
    yes = {"a dog": 0, "a cat": 3, "a man": 1, "a bird": 2}
    rated = table(photo_folder / "r.csv", [("200.png", t, n, 5 - n) for t, n in yes.items()], "image caption yes no")
    sides = [table(photo_folder / f"{at}.csv", [("200.png", text) for text in [*yes][at:][:2]]) for at in (0, 2)]
    command("compare", *sides, "--ratings", rated, "--model", reward_folder, "--output", tmp_path / "out")
    figures = json.loads((tmp_path / "out" / "metrics.json").read_text())["captioners"][str(sides[1])]
    said = answer_in(tmp_path / "out" / "report.html")
    assert figures["human_win_rate"]["value"] == 0.5
    assert said.startswith("With 1 photo, there are too few to tell") and "clearly" not in said
    assert all(caption in text_of(tmp_path / "out" / "report.html") for caption in yes)


def test_compare_names_the_winner_and_the_photos_left_out(command, reward, reward_folder, photo_folder, tmp_path):
    ranked = {path.name: reward.rank(path, list(map(tiny.sentence, range(9)))) for path in photo_folder.glob("*.png")}
    worst = table(photo_folder / "worst.csv", [(name, own[-1]["caption"]) for name, own in ranked.items()])
    best = table(photo_folder / "best.csv", [(name, own[0]["caption"]) for name, own in ranked.items()][2:])
    command("compare", worst, best, "--model", reward_folder, "--output", tmp_path / "out")
    said = answer_in(tmp_path / "out" / "report.html")
    assert "best.csv beats worst.csv on 10 photos" in said and "leaves out 2 photos" in said
    assert "best.csv lacks 2" in text_of(tmp_path / "out" / "report.html")


def test_compare_names_the_best_of_three_and_shows_it_on_a_phone(command, reward, reward_folder, photo_folder, browser):
    captions = list(dict.fromkeys(map(tiny.sentence, range(9))))
    ranked = {path.name: reward.rank(path, captions) for path in photo_folder.glob("*.png")}
    files = [
        table(photo_folder / f"captioner_{name}.csv", [(photo, own[at]["caption"]) for photo, own in ranked.items()])
        for name, at in {"baseline": -1, "middling": 4, "winning": 0}.items()
    ]
    command("compare", *files, "--model", reward_folder, "--output", photo_folder / "out")
    page = photo_folder / "out" / "report.html"
    assert answer_in(page).startswith("By the reward's score, captioner_winning.csv is the best")
    browser.get(page.as_uri())
    assert browser.execute_script(RIGHTMOST_CELL) <= 390


def test_without_form_the_gallery_blames_none_and_calls_no_pair_worst(command, reward_folder, photo_folder, tmp_path):
    pairs = table(photo_folder / "in.csv", [("200.png", "a red dog runs on the"), ("200.png", "grass on a dog red")])
    outputs = "--output", tmp_path / "out.csv", "--report", tmp_path / "page.html"
    command("score", pairs, "--no-form", "--model", reward_folder, *outputs)
    page = text_of(tmp_path / "page.html").lower()
    assert [words for words in ("middle of a phrase", "wording", "worst", "lowest scores") if words in page] == []
    assert "cannot see a false detail" in answer_in(tmp_path / "page.html")


def test_evaluate_calls_chance_by_its_name_and_few_photos_too_few(reward, other_ratings, tmp_path):
    rated = pd.read_csv(other_ratings)
    rated["image"] = [other_ratings.parent / name for name in rated.image]
    rated[["yes", "no"]] = np.random.default_rng(1).permutation(rated[["yes", "no"]])
    said = {}
    for name, rows in {"shuffled": rated, "few": rated[rated.image.isin(rated.image.unique()[:6])]}.items():
        rows.to_csv(tmp_path / "r.csv", index=False)
        said[name] = " ".join(answer(evaluate(reward, tmp_path / "r.csv", perturbed=0)))
    assert "no better than chance" in said["shuffled"] and "too few to tell" in said["few"]
    assert "calibrate" not in said["shuffled"] + said["few"]


def test_aggregate_opens_with_the_rater_who_guesses_and_labels_thirds(tmp_path):
    guesses = np.random.default_rng(0).random(60) < 0.5
    scripts = {"ann": lambda n: n % 5 == 0, "bo": lambda n: n % 5 == 0 and n > 10, "guesser": guesses.__getitem__}
    rows = [("0.png", f"caption {n}", name, vote(n)) for n in range(60) for name, vote in scripts.items()]
    results = aggregate(table(tmp_path / "r.csv", rows, "image caption rater vote"), tmp_path / "out")
    page = tmp_path / "out" / "report.html"
    assert results["alpha"] < 0.2 and '"guesser" disagrees with the other raters. The others agree well' in answer_in(
        page
    )
    assert "can learn little" not in text_of(page) and list(results["shares"]) == ["0", "1/3", "2/3", "1"]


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
    rated = table(tmp_path / "r.csv", [("0.png", f"caption {n}", 2, 2) for n in range(12)], "image caption yes no")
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
    assert "Specificity" in said and "At the last step the alarm sounded" in said and re.search(r"rho of 0\.\d\d", text)
    assert re.search(r"step 2\. Captions that repeat a phrase rose.*step 4\. Captions that stop mid-phrase", text, re.S)


@pytest.fixture
def monitored(reward, tmp_path, monkeypatch):
    """Train with 16 unseen photos, and return the report."""
    monkeypatch.setattr("vqar_reward.report.document.Report.charts", lambda *_: None)

    def run(trainer, **options):
        RewardMonitor(reward, probe_photos=PROBES, every=2, **options).attach(trainer)
        trainer.train()
        return tmp_path / "report.html"

    return run


def test_the_opening_of_a_quiet_run(monitored, tmp_path):
    said = answer_in(monitored(trainer_for(tmp_path, learning_rate=1e-7)))
    assert re.match(r"Specificity, by an independent model, did not clearly change: .* on 16 unseen photos", said)
    assert said.endswith("No alarm sounded. It notices only large changes, so that is no proof of truer captions.")


def test_the_opening_of_a_run_that_degenerates(monitored, tmp_path):
    page = monitored(trainer_for(tmp_path, is_short, max_steps=60, beta=0.0), stop_on_alarm=True)
    assert "on 16 unseen photos" in answer_in(page) and "may be being gamed" in text_of(page)
    assert answer_in(page).endswith("the alarm sounded, so read the captions before you use this model.")


def test_an_alarm_that_cleared_is_no_reason_for_distrust(monitored, tmp_path, monkeypatch):
    script = iter(["a dog runs", "a dog runs on the grass and the snow", "a dog runs"])
    monkeypatch.setattr("vqar_trainers.monitor.callback.greedy_captions", lambda *_: [next(script)] * len(PROBES))
    page = monitored(trainer_for(tmp_path))
    assert answer_in(page).endswith("at step 2, and had cleared by the end.") and "gamed" not in text_of(page)


@pytest.mark.parametrize(
    ("score", "ciders", "opening"),
    [
        (0.6, [0.78] * 16, "The reward rose while CIDEr fell by 22%. A gamed reward looks like that, so read"),
        (0.6, [0, 1.56] * 8, "The reward rose while CIDEr fell by 22%. A gamed reward looks like that, though on 16"),
        (0.4, [0.78] * 16, "Agreement with people's captions (CIDEr) fell"),
        (0.6, [1.1] * 16, "Agreement with people's captions (CIDEr) rose"),
    ],
)
def test_an_independent_figure_that_fell_while_the_reward_rose_comes_first(score, ciders, opening):
    before, after = [{"reward": 0.5, "cider": 1.0}] * 16, [{"reward": score, "cider": cider} for cider in ciders]
    assert " ".join(_outcome(before, after, [], None)).startswith(opening)


def test_the_opening_says_when_rho_has_collapsed():
    def said(*rhos):
        return " ".join(_fallen_rho([{"reweighted/spearman": rho, "heldout/spearman": 0.5} for rho in rhos]))

    assert "fell from 0.50 to 0.10" in said(0.5, 0.4, 0.1) and not said(0.5, 0.1, 0.45)


def test_a_report_fits_a_phone_and_its_thresholds_are_right(reward, other_ratings, browser, tmp_path):
    reward.name_or_path = "/a/long/path" * 20
    evaluate(reward, other_ratings, tmp_path / "out", perturbed=0)
    rated = pd.read_csv(other_ratings)
    kept = reward.score([other_ratings.parent / name for name in rated.image], rated.caption) >= 0.5
    good = rated.yes > rated.no
    hits = (kept & good).sum()
    row = f"--threshold 0.5 0.500 {hits / kept.sum():.3f} ({hits} of {kept.sum()}) {hits / good.sum():.3f} ({hits} of"
    assert row in " ".join(text_of(tmp_path / "out" / "report.html").split())
    gap = abs(reward.score([other_ratings.parent / name for name in rated.image], rated.caption) - rated.yes / 5).mean()
    assert f"lies {100 * gap:.1f} points from" in answer_in(tmp_path / "out" / "report.html")

    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") == 390
    assert browser.execute_script(RIGHTMOST_CELL) <= 390
    shrinkage = "return [...document.querySelectorAll('.charts img')].map(chart => chart.width / chart.naturalWidth)"
    assert min(browser.execute_script(shrinkage)) > 0.95


def test_on_a_phone_a_wide_table_keeps_its_headers_and_a_tap_enlarges_a_photo(browser, tmp_path):
    report = Report("Audit", [])
    report.table(["Category", "Rows", "Slope", "p"], [["dog", 12, 0.5, 0.001]])
    report.gallery([Card(Photo(tiny.picture(0).resize((1600, 1200))), [("Score 0.5", "a dog")])])
    report.write(tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())
    assert browser.find_element("tag name", "table").text.split() == ["Category", "dog", "12", "0.500", "0.001"]
    labels = "return [...document.querySelectorAll('td + td')].map(td => getComputedStyle(td, '::before').content)"
    assert browser.execute_script(labels) == ['"Rows"', '"Slope"', '"p"']

    photo = browser.find_element("css selector", ".gallery img")
    widths = []
    for _ in range(2):
        browser.find_element("css selector", ".gallery label").click()
        widths.append(photo.size["width"])
    assert widths == [800, 358] and photo.get_property("naturalWidth") == 800
