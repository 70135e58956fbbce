"""The page that `evaluate` writes."""

from pathlib import Path
from typing import Any

import pandas as pd

from vqar_reward.data.images import Photo
from vqar_reward.data.pascal50s import LISTS
from vqar_reward.evaluation.protocols import Figures, Scorers
from vqar_reward.report import plots
from vqar_reward.report.document import Card, Report
from vqar_reward.stats.metrics import reliability
from vqar_reward.stats.thresholds import BETAS

_DISAGREEMENTS = 8
_MEASURES = {
    "spearman": "Spearman rho",
    "kendall_b": "Kendall tau-b",
    "kendall_c": "Kendall tau-c",
    "mse": "MSE (lower is better)",
    "auc": "ROC AUC",
    "brier": "Brier score (lower is better)",
    "ece": "ECE (lower is better)",
    "ece_above_0.2": "ECE of scores above 0.2",
    "within_photo_accuracy": "Two captions of one photo in the right order",
    "pr_auc": "PR-AUC",
    "recall_at_precision_80": "Recall at precision 0.8",
    "top_20_precision": "Precision of the top 20%",
    "top_20_recall": "Recall of the top 20%",
    **{point: f"{point.upper()} at its threshold" for point in BETAS},
    **{
        f"{p}_{part}": f"{part.title()} at the {p.upper()} threshold" for p in BETAS for part in ("precision", "recall")
    },
    **{kind: f"{kind}: {text}" for kind, text in LISTS.items()},
    "mean": "Mean of the four",
}
_GROUPS = {
    "paper": "The VQAR paper's perturbations. A synonym should cost nothing. Masking hides half of the object labels.",
    "errors": "Fluent captions that are wrong or empty, by kind of error.",
    "trained": "Malformed text, of kinds that the reward was trained against.",
    "unseen": "Malformed text, of kinds that training leaves out.",
    "style": "Other ways of writing a good caption, which should cost little.",
}


def write_page(path: Path, results: dict[str, Any], rated: pd.DataFrame, scorers: Scorers) -> None:
    report = Report("Reward evaluation")
    report.paragraph(
        f"Reward: {results['model']}. Cosine is the backbone's, calibrated on the same ratings as the reward. "
        "Brackets hold 95% intervals from a bootstrap over photos, and differences are paired."
    )
    if results["left_out_photos"]:
        report.notice(f"{results['left_out_photos']} rated photos are left out, because the reward trained on them.")

    report.heading("Agreement with the ratings")
    cuts = ", ".join(f"{point.upper()} {cut:.2f}" for point, cut in results["thresholds"]["reward"].items())
    report.paragraph(
        f"{results['pairs']:,} pairs of {results['photos']:,} photos. A pair's human score is its share of yes, and it "
        f"is good when most raters accepted it. The thresholds ({cuts}) were chosen when the reward was calibrated. "
        "They suit those raters and captions; `vqar-reward calibrate` refits them to others."
    )
    _comparison(report, results["ratings"])
    bins = {name.title(): reliability(scores, rated.rating.to_numpy()) for name, scores in scorers.items()}
    report.figure(plots.reliability_diagram(bins), "Reliability diagram")

    if "experts" in results:
        report.heading("Agreement with Flickr8k's experts")
        report.paragraph(
            "The same photos, without pairs whose text is one of the photo's own captions. Correlations take each of "
            "the three grades as a row. A pair is good when two or more experts gave it 3 or 4 out of 4."
        )
        _comparison(report, results["experts"])
    if "pascal50s" in results:
        report.heading("Pascal-50S")
        report.paragraph("How often the caption that people preferred scores higher. A tie counts half.")
        _comparison(report, results["pascal50s"])
    for key, title in (("perturbations", "accepted captions"), ("pascal50s_perturbations", "Pascal-50S captions")):
        if key in results:
            report.heading(f"Synthetic edits of {title}")
            _perturbations(report, results[key])

    scored = rated.assign(score=scorers["reward"], gap=scorers["reward"] - rated.rating)
    _gallery(report, "Scored highest above the ratings", scored[scored.gap > 0].nlargest(_DISAGREEMENTS, "gap"))
    _gallery(report, "Scored furthest below the ratings", scored[scored.gap < 0].nsmallest(_DISAGREEMENTS, "gap"))
    report.write(path)


def _comparison(report: Report, figures: Figures) -> None:
    rows = [[_MEASURES[measure], *by_scorer.values()] for measure, by_scorer in figures.items()]
    report.table(["Measure", "Reward", "Cosine", "Difference"], rows)


def _perturbations(report: Report, groups: dict[str, dict[str, dict[str, Any]]]) -> None:
    report.notice("A program made these edits and no person checked them, so a few leave a caption sound.")
    header = ["Edit", "Captions", "Reward's drop", "Cosine's drop", "Edit wins: reward", "Edit wins: cosine"]
    columns = [(measure, scorer) for measure in ("drop", "edit_wins") for scorer in ("reward", "cosine")]
    for group, kinds in groups.items():
        report.paragraph(_GROUPS[group])
        rows = [[kind, row["captions"], *(row[m].get(s, "") for m, s in columns)] for kind, row in kinds.items()]
        report.table(header, rows)


def _gallery(report: Report, title: str, rows: pd.DataFrame) -> None:
    if not rows.empty:
        report.heading(title)
        report.gallery(
            Card(Photo(row.image), [(f"Score {row.score:.2f}, share of yes {row.rating:.2f}", row.caption)])
            for row in rows.itertuples()
        )
