"""The page that `evaluate` writes."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vqar_reward.data.images import Photo
from vqar_reward.data.pascal50s import LISTS
from vqar_reward.evaluation import side_by_side
from vqar_reward.evaluation.protocols import Figures, Scorers
from vqar_reward.report import plots
from vqar_reward.report.document import BRACKETS, Card, Report, Term, counted, show
from vqar_reward.stats.intervals import MIN_PHOTOS, Interval
from vqar_reward.stats.metrics import reliability
from vqar_reward.stats.thresholds import BETAS

_DISAGREEMENTS = 8  # photos in each gallery. Each is embedded, and makes the page larger.
_POOR_ECE = 0.05  # Above it, the summary suggests calibrating.
_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)  # shown beside the reward's own operating points
_MEASURES: dict[str, Term | str] = {
    "spearman": Term("Spearman rho", "How well scores order the pairs as people did: 0 is chance, 1 is perfect."),
    "kendall_b": Term("Kendall tau-b", "The same, counted over every two pairs."),
    "kendall_c": Term("Kendall tau-c", "How well scores order the pairs as the grades do: 0 is chance."),
    "mse": Term("MSE", "The squared gap between score and share of yes. Lower is better."),
    "auc": Term("ROC AUC", "How often a good pair outscores a bad one."),
    "brier": Term("Brier score", "The squared gap between score and a single vote. Lower is better."),
    "ece": Term("ECE", "In groups of pairs that score alike, how far the mean score lies from the mean share of yes."),
    "mean_gap": Term("Mean gap", "How far a pair's score lies from its own share of yes. Lower is better."),
    "ece_above_0.2": Term("ECE above 0.2", "The same, without the plainly wrong pairs, which are easy."),
    "within_photo_accuracy": Term("Order within a photo", "How often two captions of one photo are in people's order."),
    "pr_auc": Term("PR-AUC", "The mean precision over all recalls."),
    "recall_at_precision_80": Term("Recall at precision 0.8", "The good pairs kept, if 4 in 5 kept ones must be good."),
    "top_20_precision": "Precision of the top 20%",
    "top_20_recall": "Recall of the top 20%",
    **{
        point: Term(f"{point.upper()} at its threshold", f"Precision and recall in one; recall counts {beta:g} times.")
        for point, beta in BETAS.items()
    },
    **{
        f"{point}_{part}": f"{part.title()} at the {point.upper()} threshold"
        for point in BETAS
        for part in ("precision", "recall")
    },
    **{kind: Term(kind, f"Between {text}.") for kind, text in LISTS.items()},
    "mean": "Mean of the four",
}
_SECTIONS = {
    "ratings": "Agreement with the ratings",
    "experts": "Agreement with Flickr8k's experts",
    "pascal50s": "Pascal-50S",
}
_NEEDS_BOTH = "it needs both good and bad pairs among those it counts."
_GROUPS = {
    "paper": "The VQAR paper's perturbations. A synonym should cost nothing. Masking hides half of the object labels.",
    "errors": "Fluent captions that are wrong or empty, by kind of error.",
    "trained": "Malformed text, of kinds that the reward was trained against.",
    "unseen": "Malformed text, of kinds that training leaves out.",
    "style": "Other ways of writing a good caption, which should cost little.",
}


def write_page(path: Path, results: dict[str, Any], rated: pd.DataFrame, scores: Mapping[str, Scorers]) -> None:
    """`scores` has each reward's for `rated`, beside cosine's."""
    report = Report("Reward evaluation", answer(results))
    if left_out := results["left_out_photos"]:
        whose = "one of the rewards" if "models" in results else "the reward"
        report.notice(f"{left_out} rated photos are left out, because {whose} trained on them.")
    if "models" in results:
        _side_by_side(report, results)
        for name, model in results["models"].items():
            report.heading(f"{name}: in short")
            report.paragraph(" ".join(answer(model)))
            _details(report, model, rated, scores[name], f"{name}: ")
    else:
        (scorers,) = scores.values()
        _details(report, results, rated, scorers, "")
    report.write(path)


def answer(results: dict[str, Any]) -> Iterator[str]:
    return _about_several(results) if "models" in results else _about_one(results)


def cells(results: dict[str, Any], section: str, measure: str) -> dict[str, Interval]:
    """Each reward's figure, or a lone reward's and cosine's, and then their differences."""
    if "models" not in results:
        return results[section][measure]
    return side_by_side.cells(_of_each(results, section, measure), results["differences"][section][measure])


def _of_each(results: dict[str, Any], section: str, measure: str) -> dict[str, Interval]:
    return {name: model[section][measure]["reward"] for name, model in results["models"].items()}


def _size(results: dict[str, Any]) -> str:
    return f"{counted(results['pairs'], 'rated pair')} of {counted(results['photos'], 'photo')}"


def _about_several(results: dict[str, Any]) -> Iterator[str]:
    yield f"This compares {len(results['models'])} rewards on {_size(results)}."
    rhos = _of_each(results, "ratings", "spearman")
    yield from side_by_side.verdicts(
        "rank correlation with people", rhos, results["differences"]["ratings"]["spearman"]
    )


def _about_one(results: dict[str, Any]) -> Iterator[str]:
    rho = results["ratings"]["spearman"]
    gap = results["ratings"]["mean_gap"]["reward"].value
    reward_rho = rho["reward"]
    size = _size(results)
    figures = f"rank correlation is {reward_rho.value:.3f}, against {show(rho['cosine'].value)} for cosine"
    if math.isnan(reward_rho.value):
        yield f"Agreement is not available, because the {size} all have the same rating or the same score."
    elif not reward_rho.has_bounds:
        yield f"With {size}, there are too few to tell how good the reward is: that needs {MIN_PHOTOS} photos."
        yield f"On them, its {figures}."
    elif reward_rho.low > 0:
        rank = rho["difference"].verdict("better than", "worse than", "not clearly better or worse than")
        yield f"On {size}, the reward agrees with people {rank} plain cosine: its {figures}."
    else:
        how = "worse than chance" if reward_rho.high < 0 else "no better than chance, as far as they can show"
        yield f"On {size}, the reward agrees with people {how}: its rank correlation is {show(reward_rho)}."
        yield "Check that each rating belongs to its pair and that yes means good; then rate more, or train on them."
    yield f"A pair's score lies {100 * gap:.1f} points from its share of yes, on average."
    if reward_rho.low > 0 and results["ece"] > _POOR_ECE:  # Calibrating cannot mend the order.
        yield f"Its calibration error (ECE) is {100 * results['ece']:.1f} points. The calibrate command can narrow it."


def _side_by_side(report: Report, results: dict[str, Any]) -> None:
    report.paragraph(BRACKETS)
    for section, differences in results["differences"].items():
        report.heading(f"Side by side: {_SECTIONS[section]}")
        # A reward may lack thresholds, and so the figures at them.
        shared = [key for key in differences if all(key in model[section] for model in results["models"].values())]
        side_by_side.add_table(report, {_MEASURES[key]: cells(results, section, key) for key in shared}, _NEEDS_BOTH)


def _details(report: Report, results: dict[str, Any], rated: pd.DataFrame, scorers: Scorers, prefix: str) -> None:
    """All about one reward. `prefix` starts each heading."""
    report.heading(f"{prefix}Choosing a threshold to filter by")
    _filtering(report, results["thresholds"]["reward"], scorers, rated.rating.to_numpy() > 0.5)

    report.heading(prefix + _SECTIONS["ratings"])
    report.paragraph(
        "A pair's human score is its share of yes. Cosine is the free baseline: the backbone's own similarity, "
        f"calibrated on the same ratings as the reward. {BRACKETS}"
    )
    if results["thresholds"]["reward"] and not results["thresholds"]["cosine"]:
        report.notice(
            "This reward holds no usable calibration of cosine, so compare the two by their order, and not by MSE, "
            "Brier score or gaps. The calibrate command fits one."
        )
    _comparison(report, results["ratings"], results["kept_pairs"]["ratings"])
    bins = {name.title(): reliability(scores, rated.rating.to_numpy()) for name, scores in scorers.items()}
    report.charts(*plots.reliability_diagram(bins))

    if "experts" in results:
        report.heading(prefix + _SECTIONS["experts"])
        report.paragraph(
            "The same photos, without pairs whose text is one of the photo's own captions. Correlations take each of "
            "the three grades as a row. A pair is good when two or more experts gave it 3 or 4 out of 4."
        )
        _comparison(report, results["experts"], results["kept_pairs"]["experts"])
    if "pascal50s" in results:
        report.heading(prefix + _SECTIONS["pascal50s"])
        report.paragraph("How often the caption that people preferred scores higher. A tie counts half.")
        _comparison(report, results["pascal50s"], {})
    for key, title in (("perturbations", "accepted captions"), ("pascal50s_perturbations", "Pascal-50S captions")):
        if key in results:
            report.heading(f"{prefix}Synthetic edits of {title}")
            _perturbations(report, results[key])

    scored = rated.assign(score=scorers["reward"], gap=scorers["reward"] - rated.rating)
    above = scored[scored.gap > 0].nlargest(_DISAGREEMENTS, "gap")
    below = scored[scored.gap < 0].nsmallest(_DISAGREEMENTS, "gap")
    _gallery(report, f"{prefix}Scored highest above the ratings", above)
    _gallery(report, f"{prefix}Scored furthest below the ratings", below)
    report.paragraph(f"The reward is {results['model']}.")


def _filtering(report: Report, stored: dict[str, float], scorers: Scorers, good: np.ndarray) -> None:
    report.paragraph(
        "A pair is good when most raters accepted it. Precision is the share of kept pairs that are good, and recall "
        "the share of good pairs that are kept. The operating points were chosen when the reward was calibrated."
    )
    flags = {f"--operating-point {point}": cut for point, cut in stored.items()}
    flags |= {f"--threshold {cut}": cut for cut in _THRESHOLDS}
    rows = []
    for flag, cut in sorted(flags.items(), key=lambda item: item[1]):
        kept = scorers["reward"] >= cut
        rows.append([flag, cut, _share(good[kept]), _share(kept[good]), _share(kept)])
    report.table(["Flag", "Score from", "Precision", "Recall", "Share kept"], rows, "no pair is kept, or none is good.")
    if good.any():
        report.charts(plots.precision_and_recall({name.title(): scores for name, scores in scorers.items()}, good))


def _share(marks: np.ndarray) -> str:
    """With its counts, since a share of three pairs means little."""
    return f"{marks.mean():.3f} ({marks.sum():,} of {len(marks):,})" if len(marks) else show(math.nan)


def _comparison(report: Report, figures: Figures, kept: Mapping[str, Mapping[str, int]]) -> None:
    def label(measure: str) -> Term | str:
        if measure not in kept:
            return _MEASURES[measure]
        by_reward = kept[measure]["reward"]
        by_cosine = kept[measure]["cosine"]
        return Term(
            str(_MEASURES[measure]), f"The reward keeps {counted(by_reward, 'pair')}, and cosine {by_cosine:,}."
        )

    rows = [[label(measure), *by_scorer.values()] for measure, by_scorer in figures.items()]
    report.table(["Measure", "Reward", "Cosine", "Difference"], rows, _NEEDS_BOTH)


def _perturbations(report: Report, groups: dict[str, dict[str, dict[str, Any]]]) -> None:
    report.notice("A program made these edits and no person checked them, so a few leave a caption sound.")
    header = ["Edit", "Captions", "Reward's drop", "Cosine's drop", "Edit wins: reward", "Edit wins: cosine"]
    columns = [(measure, scorer) for measure in ("drop", "edit_wins") for scorer in ("reward", "cosine")]
    for group, kinds in groups.items():
        report.paragraph(_GROUPS[group])
        rows = []
        for kind, change in kinds.items():
            figures = [change[measure].get(scorer, "") for measure, scorer in columns]
            rows.append([kind, change["captions"], *figures])
        report.table(header, rows)


def _gallery(report: Report, title: str, rows: pd.DataFrame) -> None:
    if not rows.empty:
        report.heading(title)
        report.gallery(
            Card(Photo(row.image), [(f"Score {row.score:.2f}, share of yes {row.rating:.2f}", row.caption)])
            for row in rows.itertuples()
        )
