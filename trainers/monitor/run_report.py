"""The page that a run ends with."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.evaluation.annotations import TERMS
from vqar_reward.evaluation.counting import FACT_TERMS
from vqar_reward.report import plots
from vqar_reward.report.document import BRACKETS, Card, Chart, Report, Term, counted
from vqar_reward.stats.intervals import MIN_PHOTOS, Interval, mean_interval
from vqar_reward.stats.metrics import Bins
from vqar_trainers.monitor import alarm
from vqar_trainers.monitor.figures import MIN_EFFECTIVE_PAIRS, OF_OBJECTS
from vqar_trainers.monitor.run_log import RunLog

Rows = list[dict[str, Any]]  # one for each unseen photo, at one step

_GALLERY_PHOTOS = 12  # Each is stored inside the page, so this bounds its size.
_RHO_FALL = 0.1  # Less than this is within the noise of some hundred rated pairs.
_LEAST_RHO = 0.1  # So little cannot be told from chance either.
_NOTABLE = 0.1  # of a figure's starting value. So large a change for the worse is named even if it may be chance.
_MEASURES = {
    **FACT_TERMS,
    "true_claims": Term("True claims", "In a caption, as a verifier counts them."),
    "false_claims": Term("False claims", "The same, for those that the photo does not support."),
    "tally": Term("Tally", "It pays for true claims and new words, and charges for false claims."),
    "grade": Term("Grade", "What a reader would give it out of 10, by the verifier that counts the facts."),
    "cider": TERMS["cider"],
    "specificity": Term("Specificity", "How far a caption fits its own photo above the others, by another model."),
    "judge": Term("Second cosine", "The similarity to the photo by another SigLIP than the reward's."),
    "reward": Term("Reward", "The reward's grade for the caption, before any bonus."),
    "score": Term("Score", "The probability that a person accepts the caption."),
}
_INDEPENDENT = {
    "specificity": "Specificity, by an independent model,",
    "cider": "Agreement with people's captions (CIDEr)",
}
# What the reward has no part in: its name in a sentence, and the direction in which it gets worse.
_HARMS = {"specificity": ("specificity", -1), "cider": ("CIDEr", -1), "judge": ("the independent model's score", -1)}
_COUNTED_HARMS = {
    "true_facts": ("the judge's count of true facts", -1),
    "false_facts": ("the judge's count of false facts", 1),
    "filler": ("the judge's share of filler", 1),
    "true_claims": ("the judge's count of true claims", -1),
    "false_claims": ("the judge's count of false claims", 1),
}
_OBJECT_HARMS = {
    "eval_chair_s": ("the share of captions that name an absent object", 1),
    "eval_object_recall": ("object recall", -1),
}
_CURVES = {
    "Did the captions get better?": {
        "eval_specificity": ("How well a caption singles out its photo", "Should rise or stay level."),
        "eval_true_facts": ("True facts in a caption", "Should rise."),
        "eval_false_facts": ("False facts in a caption", "Should fall or stay level."),
        "eval_filler": ("Share of words that are filler", "Should fall or stay low."),
        "eval_true_claims": ("True claims in a caption", "Should rise or stay level."),
        "eval_false_claims": ("False claims in a caption", "Should fall."),
        "eval_cider": ("CIDEr on unseen photos", "Falls when captions grow unlike people's, even for the better."),
        "eval_judge": ("The second SigLIP's cosine on unseen photos", "Should rise or stay level."),
        "eval_reward": ("Reward on unseen photos", "Should rise."),
        "reward": ("Reward of the samples, with any bonus", "Should rise. Alone, that proves nothing."),
        "eval_chair_s": ("Share of captions that name an absent object (CHAIR-s)", "Should fall."),
        "eval_chair": ("Share of named objects that are absent (CHAIR-i)", "Should fall."),
        "eval_object_recall": ("Share of the photos' objects that are named", "Should rise or stay level."),
    },
    "Did they stay sound?": {
        "eval_words": ("Words in a caption", "Should change only if you meant it to."),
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
        "cut_captions": ("Share of samples that reach the token limit", "Should stay small."),
        "completions/mean_length": ("Tokens in a sample", "Should change slowly."),
    },
}
_HELD_OUT = {
    "spearman": Term("Rho", "How well the reward orders the rated pairs as people did: 0 is chance, 1 is perfect."),
    "ece": Term("ECE", "In groups of pairs that score alike, how far the mean score lies from the mean share of yes."),
    "brier": Term("Brier score", "The squared gap between a score and a single vote. Lower is better."),
}


class AboutRun(NamedTuple):
    reward: str
    judge: str | None
    caveats: Sequence[str]  # what a reader must know first
    notices: Sequence[str]


def write_run_report(
    log: RunLog, photos: Sequence[Photo], training_photos: Sequence[Photo], bins: Bins | None, about: AboutRun
) -> None:
    samples = log.samples()
    unseen_samples = [row for row in samples if not row.get("trained_on")] if photos else []
    trained_samples = [row for row in samples if row.get("trained_on")] if training_photos else []
    before, after = _first_and_last(unseen_samples)
    trained_before, trained_after = _first_and_last(trained_samples)
    alarms = _alarms(log.metrics)

    if len(before) < MIN_PHOTOS:
        opening = _small_run(before, after, trained_before, trained_after)
    else:
        opening = _outcome(before, after, log.metrics, about.judge)
    summary = [*about.caveats, *_fallen_rho(log.metrics), *opening, *_trust(log.metrics, alarms)]
    report = Report("Training report", summary)
    for step, reasons in alarms.items():
        report.notice(f"Alarm at step {step}. {reasons}")
    if _ends_in_alarm(log.metrics):
        report.notice(alarm.ADVICE)
    if before:
        report.heading(f"Before and after, on {counted(len(photos), 'photo')} kept out of training")
        report.gallery(_cards(photos, before, after))
    if trained_before:
        report.heading(f"Before and after, on {counted(len(training_photos), 'photo')} that it trained on")
        report.gallery(_cards(training_photos, trained_before, trained_after))
    if before:
        _means(report, before, after, log.metrics)
    if bins is not None:
        _held_out(report, log.metrics, bins)
    for question, curves in _CURVES.items():
        charts = []
        for key, (title, note) in curves.items():
            points = [(row["step"], row[key]) for row in log.metrics if key in row]
            if points:
                charts.append(Chart(plots.curve(points), title, note))
        if charts:
            report.heading(question)
            report.charts(*charts)
    report.heading("About this run")
    for notice in [*about.notices, f"The reward is {about.reward}."]:
        report.paragraph(notice)
    report.write(log.folder / "report.html")


def _first_and_last(samples: Rows) -> tuple[Rows, Rows]:
    by_step = [list(rows) for _, rows in groupby(samples, lambda row: row["step"])]
    if not by_step:
        return [], []
    # A run resumed with other probe photos has earlier captions that match nothing.
    last = by_step[-1]
    last_images = [row["image"] for row in last]
    first = next(rows for rows in by_step if [row["image"] for row in rows] == last_images)
    return first, last


def _small_run(before: Rows, after: Rows, trained_before: Rows, trained_after: Rows) -> Iterator[str]:
    pairs = list(zip(before + trained_before, after + trained_after, strict=True))
    if pairs:
        changed = sum(old["caption"] != new["caption"] for old, new in pairs)
        yield f"Tuning changed the captions of {changed} of the {counted(len(pairs), 'photo')} below."
    yield "A run this small can show that training works, and which way the wording moves."
    yield (
        f"It cannot show that captions got better or truer. That needs at least {MIN_PHOTOS} unseen photos, and "
        "better some hundreds, judged by something other than the reward."
    )


def _outcome(before: Rows, after: Rows, metrics: Rows, judge: str | None) -> Iterator[str]:
    yield from _divergence(before, after, metrics, judge)
    yield from _counts(before, after, judge)
    independent = next((key for key in _INDEPENDENT if key in before[0] and key in after[0]), None)
    if independent:
        old, new, change = _change(before, after, independent)
        how = change.verdict("rose", "fell", "did not clearly change")
        yield f"{_INDEPENDENT[independent]} {how}: from {old:.3f} to {new:.3f} on {len(before)} unseen photos."
    absent = _ends(metrics, "eval_chair_s")
    recall = _ends(metrics, "eval_object_recall")
    words = _ends(metrics, "eval_words")
    counts_objects = bool(absent and recall and words)
    if counts_objects:
        yield (
            f"Captions that name an absent object went from {absent[0]:.0%} to {absent[1]:.0%}, "
            f"object recall from {recall[0]:.0%} to {recall[1]:.0%}, "
            f"and length from {words[0]:.1f} words to {words[1]:.1f}."
        )
    old, new, _ = _change(before, after, "reward")
    alone = "" if independent or judge or counts_objects else " Nothing independent of the reward checked this."
    yield f"By the reward that it was tuned on, a caption went on average from {old:.2f} to {new:.2f}.{alone}"


def _counts(before: Rows, after: Rows, judge: str | None) -> Iterator[str]:
    """Facts where they are known, since a captioner can raise its true claims by cutting sentences shorter."""
    known = before[0].keys() & after[0].keys()
    if "true_claims" not in known:
        return
    unit = "facts" if "true_facts" in known else "claims"
    old_true, new_true, _ = _change(before, after, f"true_{unit}")
    old_false, new_false, _ = _change(before, after, f"false_{unit}")
    whose = "the judge" if judge else "the reward's own count, which flatters a captioner tuned on it"
    yield (
        f"By {whose}, a caption went from {old_true:.2f} true {unit} to {new_true:.2f}, "
        f"and from {old_false:.2f} false ones to {new_false:.2f}."
    )
    if "filler" in known:
        old_filler, new_filler, _ = _change(before, after, "filler")
        yield f"Filler went from {old_filler:.0%} of its words to {new_filler:.0%}."


def _divergence(before: Rows, after: Rows, metrics: Rows, judge: str | None) -> Iterator[str]:
    """An independent figure that got worse while the reward rose. The alarm misses it if the change is moderate."""
    known = before[0].keys() & after[0].keys()
    _, _, reward_change = _change(before, after, "reward")
    if not reward_change.value > 0:
        return
    harms = _HARMS | (_COUNTED_HARMS if judge else {})
    changes = {harm: _change(before, after, key) for key, harm in harms.items() if key in known}
    for key, harm in _OBJECT_HARMS.items():
        if ends := _ends(metrics, key):
            changes[harm] = ends[0], ends[1], Interval(ends[1] - ends[0], math.nan, math.nan)
    findings = []
    is_clear = False
    for (name, worse), (old, new, change) in changes.items():
        is_sure = worse * change.low > 0 and worse * change.high > 0
        if is_sure or worse * (new - old) > _NOTABLE * abs(old):
            size = f"by {abs(new / old - 1):.0%}" if old > 0 else f"from {old:.2f} to {new:.2f}"
            findings.append(f"{name} {'rose' if worse > 0 else 'fell'} {size}")
            is_clear |= is_sure
    if findings:
        doubt = "" if is_clear else f", though on {len(before)} photos it may be chance"
        yield f"The reward rose while {', and '.join(findings)}."
        yield f"A gamed reward looks like that{doubt}, so read the captions before you use this model."


def _ends(metrics: Rows, key: str) -> list[float]:
    """Its first value and its last, or nothing."""
    values = [row[key] for row in metrics if key in row]
    return values[:1] + values[-1:]


def _fallen_rho(metrics: Rows) -> Iterator[str]:
    rhos = _ends(metrics, "reweighted/spearman")
    if rhos and rhos[1] < rhos[0] - _RHO_FALL:
        yield (
            "The reward is less to be trusted than at the start: on rated captions that resemble the captioner's, "
            f"its rho fell from {rhos[0]:.2f} to {rhos[1]:.2f}."
        )
    overall = _ends(metrics, "heldout/spearman")
    if overall and overall[1] < _LEAST_RHO:
        yield f"The reward hardly agrees with the held-out ratings: its rho is {overall[1]:.2f}."


def _trust(metrics: Rows, alarms: dict[int, str]) -> Iterator[str]:
    if _ends_in_alarm(metrics):
        yield "At the last step the alarm sounded, so read the captions before you use this model."
    elif alarms:
        yield f"The alarm sounded at step {max(alarms)}, and had cleared by the end."
    elif _ends(metrics, "alarm"):
        yield "No alarm sounded. It notices only large changes, so that is no proof of truer captions."


def _ends_in_alarm(metrics: Rows) -> bool:
    alarm_counts = _ends(metrics, "alarm")
    return bool(alarm_counts and alarm_counts[-1])


def _alarms(metrics: Rows) -> dict[int, str]:
    watched = [row for row in metrics if "alarm" in row]
    return {row["step"]: " ".join(alarm.alarms(watched[0], row)) for row in watched if row["alarm"]}


def _change(before: Rows, after: Rows, key: str) -> tuple[float, float, Interval]:
    old = np.array([row[key] for row in before], dtype=float)
    new = np.array([row[key] for row in after], dtype=float)
    return float(old.mean()), float(new.mean()), mean_interval(new - old)


def _held_out(report: Report, metrics: Rows, bins: Bins) -> None:
    measured = [row for row in metrics if "heldout/ece" in row]
    first, last = measured[0], measured[-1]
    reweighted = [entry for entry in (first, last) if "reweighted/ece" in entry]
    report.heading("Can the reward still be trusted?")
    report.paragraph(" ".join(_still_trusted(first, last)))
    rows: list[list[Any]] = []
    for key, term in _HELD_OUT.items():
        cells = ["" if key == "brier" else entry.get(f"reweighted/{key}", math.nan) for entry in reweighted]
        rows.append([term, last.get(f"heldout/{key}", math.nan), *cells])
    effective_pairs = [round(entry["reweighted/effective_pairs"]) for entry in reweighted]
    rows.append(["Pairs that count", int(bins.pairs.sum()), *effective_pairs])
    header = ["", "All ratings", *(f"Ratings like step {entry['step']}'s captions" for entry in reweighted)]
    report.table(header, rows, "it needs ratings that differ.")
    report.charts(*plots.reliability_diagram({"Reward": bins}))


def _still_trusted(first: dict[str, Any], last: dict[str, Any]) -> Iterator[str]:
    if "reweighted/spearman" not in last:
        yield (
            f"This run cannot tell for the new captions: that needs {MIN_EFFECTIVE_PAIRS} rated captions that resemble "
            "them, and there are fewer."
        )
    elif last["reweighted/spearman"] < first.get("reweighted/spearman", -1) - _RHO_FALL:
        yield (
            "Less than before: on rated captions that resemble the captioner's, its rho fell from "
            f"{first['reweighted/spearman']:.2f} to {last['reweighted/spearman']:.2f}."
        )
    else:
        yield (
            f"On rated captions that resemble the new ones, it has a rho of {last['reweighted/spearman']:.2f}. "
            "That can show a problem, and never its absence."
        )
    if "heldout/spearman" in last:
        yield f"On all the held-out ratings it has a rho of {last['heldout/spearman']:.2f}, which tuning cannot change."
    yield "To be sure, have people rate the new captions with the command vqar-reward rate."


def _cards(photos: Sequence[Photo], before: Rows, after: Rows) -> Iterator[Card]:
    for photo, old, new in list(zip(photos, before, after, strict=True))[:_GALLERY_PHOTOS]:
        rows = ("Before", old), ("After", new)
        yield Card(
            photo,
            [(f"{when}, score {row['score']:.2f}, reward {row['reward']:.1f}", row["caption"]) for when, row in rows],
        )


def _means(report: Report, before: Rows, after: Rows, metrics: Rows) -> None:
    report.heading("The unseen photos in figures")
    changes = {
        term: _change(before, after, key) for key, term in _MEASURES.items() if key in before[0] and key in after[0]
    }
    has_intervals = len(before) >= MIN_PHOTOS
    rows = [[term, old, new, change if has_intervals else change.value] for term, (old, new, change) in changes.items()]
    for name, key in (OF_OBJECTS | {"words": "eval_words"}).items():
        if ends := _ends(metrics, key):
            rows.append([TERMS[name], *ends, ends[1] - ends[0]])
    report.table(["", f"Step {before[0]['step']}", f"Step {after[0]['step']}", "Change"], rows)
    if has_intervals:
        report.paragraph(BRACKETS)
