"""The page that a run ends with."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.report import plots
from vqar_reward.report.document import Card, Report
from vqar_reward.stats.intervals import mean_interval
from vqar_reward.stats.metrics import Bins
from vqar_trainers.monitor import alarm
from vqar_trainers.monitor.run_log import RunLog

_GALLERY_PHOTOS = 24
_CURVES = {
    "reward": "Reward of samples, with any bonus",
    "eval_reward": "Reward on unseen photos",
    "eval_cider": "CIDEr on unseen photos",
    "eval_judge": "The judge on unseen photos",
    "eval_chair": "CHAIR: share of named objects that are absent",
    "eval_words": "Words in a greedy caption",
    "eval_repetition": "Share that repeat a phrase",
    "eval_cut_off": "Share that stop mid-phrase",
    "eval_diversity": "Share of word pairs that are distinct",
    "eval_drift": "Drift from the reward's captions",
    "eval_strong_sentiment": "Share of samples with strong sentiment",
    "eval_variability": "Variability of samples (higher is more alike)",
    "kl": "KL to the starting model",
    "beta": "Price of KL (beta)",
    "entropy": "Entropy (nats a token)",
    "clip_fraction": "Share of tokens clipped",
    "caption_length": "Tokens in a sampled caption",
    "completions/mean_length": "Tokens in a sampled caption (TRL)",
    "heldout/spearman": "Held-out rho",
    "heldout/ece": "Held-out ECE",
    "heldout/brier": "Held-out Brier score",
    "reweighted/effective_pairs": "Rated pairs like the policy's (effective)",
    "reweighted/spearman": "Rho on pairs like the policy's",
    "reweighted/ece": "ECE on pairs like the policy's",
}


def write_run_report(
    log: RunLog, photos: Sequence[Photo], bins: Bins | None, notices: Sequence[str], reward: str
) -> None:
    report = Report("Training report")
    report.paragraph(f"Reward: {reward}. Rewards are logits, and a score is their sigmoid.")
    for notice in notices:
        report.notice(notice)
    watched = [row for row in log.metrics if "alarm" in row]
    if alarmed := [row for row in watched if row["alarm"]]:
        reasons = " ".join(alarm.alarms(watched[0], alarmed[-1]))
        steps = ", ".join(str(row["step"]) for row in alarmed)
        report.notice(f"The alarm sounded at step {steps}. {reasons} {alarm.ADVICE}")

    series = {title: [(row["step"], row[key]) for row in log.metrics if key in row] for key, title in _CURVES.items()}
    if series := {title: points for title, points in series.items() if points}:
        report.heading("Curves")
        report.figure(plots.curves(series), "; ".join(series))

    by_step = [list(rows) for _, rows in groupby(log.samples(), lambda row: row["step"])]
    # A run resumed with other probe photos has earlier captions that match nothing.
    by_step = [rows for rows in by_step if [row["image"] for row in rows] == [row["image"] for row in by_step[-1]]]
    if by_step and photos:
        _before_and_after(report, photos, by_step[0], by_step[-1])

    if bins is not None:
        report.heading("Calibration on held-out ratings")
        report.paragraph(
            "The reward is frozen, so its held-out rho, ECE and Brier score should stay flat. That shows that it is "
            "intact, not that it still holds for the captions that the policy now writes: read those above."
        )
        _reweighted(report, log.metrics)
        report.figure(plots.reliability_diagram({"Reward": bins}), "Reliability diagram")
    report.write(log.folder / "report.html")


def _reweighted(report: Report, metrics: list[dict[str, Any]]) -> None:
    if rows := [row for row in metrics if "reweighted/effective_pairs" in row]:
        report.paragraph(
            "Weighted toward the rated pairs that resemble the policy's. This can show a problem, never its absence."
        )
        report.table(
            ["Step", "Effective pairs", "Rho", "ECE"],
            [
                [row["step"], round(row["reweighted/effective_pairs"])]
                + [row.get(f"reweighted/{name}", "too few to tell") for name in ("spearman", "ece")]
                for row in (rows[0], rows[-1])
            ],
        )


def _before_and_after(report: Report, photos: Sequence[Photo], before: list[dict], after: list[dict]) -> None:
    def values(rows: list[dict[str, Any]], key: str) -> np.ndarray:
        return np.array([row[key] for row in rows], dtype=float)

    report.heading(f"Greedy captions of {len(photos)} unseen photos")
    report.table(
        ["Mean", f"Step {before[0]['step']}", f"Step {after[0]['step']}", "Change [95% interval]"],
        [
            [key.title(), old.mean(), new.mean(), mean_interval(new - old)]
            for key in ("reward", "score")
            for old, new in [(values(before, key), values(after, key))]
        ],
    )
    report.gallery(
        Card(
            photo,
            [(f"{when}, score {row['score']:.2f}", row["caption"]) for when, row in [("Before", old), ("After", new)]],
        )
        for photo, old, new in list(zip(photos, before, after, strict=True))[:_GALLERY_PHOTOS]
    )
