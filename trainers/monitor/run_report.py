"""The page that a run ends with."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.report import plots
from vqar_reward.report.document import BRACKETS, Card, Chart, Report, Term
from vqar_reward.stats.intervals import MIN_PHOTOS, Interval, mean_interval
from vqar_reward.stats.metrics import Bins
from vqar_trainers.monitor import alarm
from vqar_trainers.monitor.figures import MIN_EFFECTIVE_PAIRS
from vqar_trainers.monitor.run_log import RunLog

Rows = list[dict[str, Any]]  # one for each unseen photo, at one step

_GALLERY_PHOTOS = 12
_MEASURES = {
    "cider": Term("CIDEr", "Agreement with people's captions of the same photos."),
    "judge": Term("The judge", "The similarity to the photo by another model than the reward's."),
    "reward": Term("Reward", "The logit that was trained on."),
    "score": Term("Score", "The same, as the probability that a person accepts the caption."),
}
_WITNESSES = {"cider": "agreement with people's captions (CIDEr)", "judge": "an independent model"}
_CURVES = {
    "Did the captions get better?": {
        "eval_cider": ("CIDEr on unseen photos", "Should rise or stay level."),
        "eval_judge": ("The judge on unseen photos", "Should rise or stay level."),
        "eval_reward": ("Reward on unseen photos", "Should rise."),
        "reward": ("Reward of the samples, with any bonus", "Should rise. Alone, that proves nothing."),
        "eval_chair": ("Share of named objects that are absent (CHAIR)", "Should fall."),
    },
    "Did they stay sound?": {
        "eval_words": ("Words in a caption", "Should stay within a fifth of the start."),
        "eval_repetition": ("Share that repeat a phrase", "Should fall or stay low."),
        "eval_cut_off": ("Share that stop mid-phrase", "Should fall or stay low."),
        "eval_diversity": ("Share of word pairs that are distinct", "Should rise or stay level."),
        "eval_drift": ("Distance from the captions that the reward learned on", "Should fall or stay level."),
        "eval_strong_sentiment": ("Share of samples with strong sentiment", "Should stay level."),
        "eval_variability": ("How alike a photo's samples are", "Should stay level."),
    },
    "Was training steady?": {
        "kl": ("Distance from the starting model (KL)", "Should level off at a few nats."),
        "beta": ("Price of that distance (beta)", "Should settle."),
        "entropy": ("Randomness of a token (entropy)", "Should change slowly."),
        "clip_fraction": ("Share of tokens whose update was clipped", "Should stay small."),
        "caption_length": ("Tokens in a sample", "Should change slowly."),
        "completions/mean_length": ("Tokens in a sample", "Should change slowly."),
    },
}
_HELD_OUT = {
    "spearman": Term("Rho", "How well the reward orders the rated pairs as people did: 0 is chance, 1 is perfect."),
    "ece": Term("ECE", "How far its scores lie from people's share of yes. Lower is better."),
    "brier": Term("Brier score", "The squared gap between a score and a single vote. Lower is better."),
}


def write_run_report(
    log: RunLog, photos: Sequence[Photo], bins: Bins | None, notices: Sequence[str], reward: str
) -> None:
    by_step = [list(rows) for _, rows in groupby(log.samples(), lambda row: row["step"])]
    # A run resumed with other probe photos has earlier captions that match nothing.
    by_step = [rows for rows in by_step if [row["image"] for row in rows] == [row["image"] for row in by_step[-1]]]
    before, after = (by_step[0], by_step[-1]) if by_step and photos else ([], [])
    alarms = _alarms(log.metrics)

    report = Report("Training report", [*_outcome(before, after), *_trust(log.metrics, alarms)])
    for step, reasons in alarms.items():
        report.notice(f"Alarm at step {step}. {reasons}")
    for notice in [alarm.ADVICE] * bool(alarms) + list(notices):
        report.notice(notice)
    if before:
        _before_and_after(report, photos, before, after)
    if bins is not None:
        _held_out(report, log.metrics, bins)
    for question, curves in _CURVES.items():
        series = {key: [(row["step"], row[key]) for row in log.metrics if key in row] for key in curves}
        if charts := [Chart(plots.curve(points), *curves[key]) for key, points in series.items() if points]:
            report.heading(question)
            report.charts(*charts)
    report.paragraph(f"The reward is {reward}.")
    report.write(log.folder / "report.html")


def _outcome(before: Rows, after: Rows) -> Iterator[str]:
    if len(before) < MIN_PHOTOS:
        yield f"There are too few unseen photos to tell whether the captioner got better: that needs {MIN_PHOTOS}."
    witness = next((key for key in _WITNESSES if before and key in before[0] and key in after[0]), None)
    if witness:
        old, new, change = _change(before, after, witness)
        how = change.verdict("got better", "got worse", "did not clearly change")
        whose = _WITNESSES[witness]
        yield f"By {whose}, the captioner {how}: from {old:.3f} to {new:.3f} on {len(before)} unseen photos."
    if before:
        old, new, _ = _change(before, after, "score")
        alone = "" if witness else " Nothing independent of the reward checked this."
        yield f"By the reward that it was tuned on, its mean score went from {old:.2f} to {new:.2f}.{alone}"


def _trust(metrics: Rows, alarms: dict[int, str]) -> Iterator[str]:
    if alarms:
        yield f"Do not trust the reward from step {min(alarms)} on: the alarm sounded, so it may have been gamed."
    elif any("alarm" in row for row in metrics):
        yield "No alarm sounded, so nothing suggests that the reward was gamed."
    if rows := [row for row in metrics if "heldout/spearman" in row]:
        rho, ece = rows[-1]["heldout/spearman"], rows[-1]["heldout/ece"]
        yield f"On held-out ratings the reward has a rho of {rho:.2f} and an ECE of {ece:.3f}."


def _alarms(metrics: Rows) -> dict[int, str]:
    watched = [row for row in metrics if "alarm" in row]
    return {row["step"]: " ".join(alarm.alarms(watched[0], row)) for row in watched if row["alarm"]}


def _change(before: Rows, after: Rows, key: str) -> tuple[float, float, Interval]:
    old, new = (np.array([row[key] for row in rows], dtype=float) for rows in (before, after))
    return float(old.mean()), float(new.mean()), mean_interval(new - old)


def _held_out(report: Report, metrics: Rows, bins: Bins) -> None:
    report.heading("Can the reward still be trusted?")
    report.paragraph(
        "The reward is frozen, so its figures on all the held-out ratings stay the same while it is intact. The other "
        "columns weigh most the rated pairs that resemble the captioner's. They can show a problem, never its absence."
    )
    measured = [row for row in metrics if "heldout/ece" in row]
    ends = [row for row in (measured[0], measured[-1]) if "reweighted/effective_pairs" in row]
    rows: list[list[Any]] = [
        [term, measured[-1].get(f"heldout/{key}", math.nan)]
        + [row.get(f"reweighted/{key}", math.nan) if key != "brier" else "" for row in ends]
        for key, term in _HELD_OUT.items()
    ]
    rows.append(
        ["Pairs that count", int(bins.pairs.sum()), *(round(row["reweighted/effective_pairs"]) for row in ends)]
    )
    missing = f"it needs ratings that differ, and {MIN_EFFECTIVE_PAIRS} pairs that resemble the captioner's."
    report.table(["", "All ratings", *(f"Like step {row['step']}'s" for row in ends)], rows, missing)
    report.charts(*plots.reliability_diagram({"Reward": bins}))


def _before_and_after(report: Report, photos: Sequence[Photo], before: Rows, after: Rows) -> None:
    report.heading(f"Captions of {len(photos)} photos that were not trained on")
    rows = [
        [term, *_change(before, after, key)] for key, term in _MEASURES.items() if key in before[0] and key in after[0]
    ]
    report.table(["Mean", f"Step {before[0]['step']}", f"Step {after[0]['step']}", "Change"], rows)
    report.paragraph(BRACKETS)
    report.gallery(
        Card(
            photo,
            [(f"{when}, score {row['score']:.2f}", row["caption"]) for when, row in [("Before", old), ("After", new)]],
        )
        for photo, old, new in list(zip(photos, before, after, strict=True))[:_GALLERY_PHOTOS]
    )
