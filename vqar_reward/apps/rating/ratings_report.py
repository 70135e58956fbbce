"""The report on a set of ratings, and its findings in plain words."""

import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vqar_reward.apps.rating import reliability
from vqar_reward.data.ratings import MAX_SKIPS
from vqar_reward.report import plots
from vqar_reward.report.document import Chart, Report, counted

Results = Mapping[str, Any]

_CHANCE_ALPHA = 0.2  # Below it, raters are said to agree little more than by chance.
_GOOD_ALPHA = 2 / 3  # the least from which Krippendorff would draw conclusions
_MIN_SHARED = 10  # With fewer things that two raters judged, alpha says nothing.
_NAMED_RATERS = 5  # in a sentence
_JUDGED = {"votes": "pair", "claims": "claim", "pairs": "pair"}
_RULES = {
    "votes": "A pair's rating is its share of yes, and it is accepted above one half.",
    "claims": "A claim is false if most raters marked some word of it, and unsure if half did. Filler counts as true.",
    "pairs": "A pair is two captions of one photo. The compare command gives each captioner's win rate.",
}
_TITLES = {"mean_rating": "Mean rating", "accepted": "Share accepted"}
_RATER_COLUMNS = {
    "votes": {"answers": "Answers", "share_yes": "Share of yes"},
    "claims": {"answers": "Claims", "share_yes": "Share left unmarked"},
    "pairs": {"answers": "Answers"},
}


def answer(results: Results) -> Iterator[str]:
    yield _summary_sentence(results)
    alpha = results["alpha"]
    noun = _JUDGED[results["task"]]
    if math.isnan(alpha):
        yield f"How far they agree is not available: it needs {noun}s with two votes or more, and differing answers."
        return
    if results["shared"] < _MIN_SHARED:
        yield f"Several raters judged only {counted(results['shared'], noun)}, too few to tell how far they agree."
        return
    outliers = _outliers(results)
    others_alpha = results["alpha_without_outliers"]
    if _outliers_are_to_blame(results):
        yield f"{_named(outliers)} {'disagrees' if len(outliers) == 1 else 'disagree'} with the other raters."
        yield (
            f"The others agree {_how_well(others_alpha)}: Krippendorff's alpha is {others_alpha:.2f}, "
            f"and {alpha:.2f} with everyone."
        )
        flags = " ".join(f"--drop-rater {shlex.quote(name)}" for name in outliers)
        yield f"Talk the task over, or leave those votes out with {flags}."
    else:
        yield f"They agree {_how_well(alpha)}: Krippendorff's alpha is {alpha:.2f}, where 0 is chance and 1 is always."
        if 0 < len(outliers) < len(results["raters"]):
            yield f"Agreement with the others is lowest for {_named(outliers)}."


def warnings(results: Results) -> Iterator[str]:
    if missing := results["missing_photos"]:
        yield (
            f"No file was found for {counted(missing, 'photo')}, such as {results['first_missing_photo']}. The tables "
            "keep those ratings, but training needs the files. Put them there, or pass --images with their folder."
        )
    alpha = results["alpha"]
    if alpha < _CHANCE_ALPHA and results["shared"] >= _MIN_SHARED and not _outliers_are_to_blame(results):
        yield (
            f"Raters agree {_how_well(alpha)} (alpha {alpha:.2f}), so a reward can learn little from these votes. "
            "Check that they understood the question."
        )
    if empty := [name for name, row in results["splits"].items() if not row["photos"]]:
        yield f"No photo falls in the {' or the '.join(empty)} split, and training uses all three. Rate more photos."


def ratings_report(results: Results) -> Report:
    report = Report("Ratings", answer(results))
    task = results["task"]
    for warning in warnings(results):
        report.notice(warning)
    if results["dropped_raters"]:
        report.notice(f"The votes of these raters are left out: {', '.join(results['dropped_raters'])}.")
    report.paragraph(
        f"{_RULES[task]} Dropped for over {MAX_SKIPS} skips, or nothing but skips: {results['dropped_pairs']:,}."
    )
    header = ["Split", *(_TITLES.get(key, key.title()) for key in results["splits"]["train"])]
    rows = [[name, *row.values()] for name, row in results["splits"].items()]
    report.table(header, rows, "the split is empty, or the ratings are shares and not votes.")
    if task == "votes":
        report.charts(Chart(plots.bars(results["shares"], "Share of yes", "Pairs"), "How many pairs have each rating"))
    _add_reliability(report, results)
    _add_raters(report, results)
    return report


def _summary_sentence(results: Results) -> str:
    splits = results["splits"].values()

    def total(key: str) -> int:
        return sum(row[key] for row in splits)

    captions = counted(results["pairs"], "caption")
    photos = counted(total("photos"), "photo")
    if results["task"] == "claims":
        claims = counted(total("claims"), "claim")
        return f"Raters found {total('false'):,} of {claims} false, in {captions} of {photos}."
    if results["task"] == "pairs":
        size = f"{counted(total('votes'), 'choice')} on {counted(results['pairs'], 'pair')} of captions of {photos}"
        return f"Raters made {size}, with a tie in {total('ties') / total('votes'):.0%}."
    accepted = np.nansum([row["accepted"] * row["pairs"] for row in splits]) / results["pairs"]
    return f"Raters accepted {accepted:.0%} of {captions} of {photos}."


def _how_well(alpha: float) -> str:
    if alpha < _CHANCE_ALPHA:
        return "little more than by chance" if alpha > 0 else "no more than by chance"
    return "in part" if alpha < _GOOD_ALPHA else "well"


def _outliers(results: Results) -> list[str]:
    return [name for name, row in results["raters"].items() if row["disagrees"]]


def _outliers_are_to_blame(results: Results) -> bool:
    are_few = 2 * len(_outliers(results)) < len(results["raters"])
    return are_few and results["alpha_without_outliers"] > max(results["alpha"], _CHANCE_ALPHA)


def _named(raters: list[str]) -> str:
    more = f" and {len(raters) - _NAMED_RATERS} more" if len(raters) > _NAMED_RATERS else ""
    return ", ".join(f'"{name}"' for name in raters[:_NAMED_RATERS]) + more


def _add_reliability(report: Report, results: Results) -> None:
    report.heading("Reliability")
    judged = f"{_JUDGED[results['task']].title()}s with two votes or more"
    figures = {"Krippendorff's alpha": results["alpha"], judged: results["shared"]}
    missing = "alpha needs two votes or more on the same thing, and differing answers."
    if _outliers(results):
        figures["Alpha without the raters who disagree"] = results["alpha_without_outliers"]
    if retest := results.get("retest"):
        figures |= {
            "Pairs rated in both rounds": retest["pairs"],
            "First round minus second: mean": retest["mean"],
            "Standard deviation": retest["std"],
            "Share within 0.25": retest["within_0.25"],
        }
        missing += " The rest need a second round of ratings, given as --retest."
    report.table(["Figure", "Value"], figures.items(), missing)


def _add_raters(report: Report, results: Results) -> None:
    report.heading("Raters")
    raters = results["raters"]
    if not raters:
        report.paragraph("Not available: the ratings have no `rater` column. --rater-column names another.")
        return
    report.paragraph(
        "Agreement is how often a rater answers as most others did, with both answers weighing alike. Guessing "
        "scores 0.5."
    )
    if outliers := _outliers(results):
        report.notice(f"These raters disagree with the others: {', '.join(outliers)}.")
    columns = _RATER_COLUMNS[results["task"]] | {"agreement": "Agreement"}
    rows = [[name, *(row[key] for key in columns)] for name, row in raters.items()]
    missing = f"agreement needs {reliability.MIN_VOTES_OF_A_KIND} answers of each kind, with three raters each."
    report.table(["Rater", *columns.values()], rows, missing)
