"""A finished job's best and worst pairs, each with the reason for its score."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from vqar_reward.jobs.scoring import Job
from vqar_reward.report.document import Card, Report, Term, counted, marked
from vqar_reward.scorers.base import Scorer
from vqar_reward.text.health import is_cut_off, repeats_a_phrase
from vqar_reward.text.verdicts import SUPPORTED

_PAIRS, _FAILURES = 12, 50


def write_gallery(job: Job, logits: np.ndarray, reward: Scorer, path: Path, kept: np.ndarray | None = None) -> None:
    """`kept` marks the rows that a filter or a reranking chose."""
    order = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()].tolist()
    count = min(_PAIRS, (len(order) + 1) // 2)
    ends = {"Best pairs": order[:count], "Worst pairs": order[count:][::-1][:count]}
    records = {at: row.record for at, row in enumerate(job) if any(at in rows for rows in ends.values())}

    def card(at: int) -> Card:
        photo, caption = job.photo(records[at]), records[at].caption
        label = f"Score {expit(logits[at]):.2f}, row {records[at].row}"
        label += "" if kept is None else ", kept" if kept[at] else ", not kept"
        if not reward.can("explain"):
            return Card(photo, [(label, caption)])
        explained = reward.ability("explain")(photo, caption)
        doubted = [(claim["start"], claim["end"]) for claim in explained["claims"] if claim["score"] < SUPPORTED]
        why = " ".join(_reasons(caption, explained, bool(doubted)))
        return Card(photo, [(label, marked(caption, doubted)), *[("Why", why)] * bool(why)])

    report = Report("Caption scores", _answer(job, logits, kept))
    report.paragraph(
        "A score is the probability that a person accepts the caption. Highlighted claims are those that the photo "
        "does not seem to support."
    )
    for title, rows in ends.items():
        if rows:
            report.heading(title)
            report.gallery(map(card, rows))
    if failed := list(islice((row for row in job if row.error), _FAILURES)):
        report.heading("Rows that failed" if len(failed) < _FAILURES else f"The first {_FAILURES} rows that failed")
        report.table(["Row, and the cause"], [[Term(f"Row {row.record.row}", row.error or "")] for row in failed])
    report.paragraph(f"The reward is {reward.description}.")
    report.write(path)


def _answer(job: Job, logits: np.ndarray, kept: np.ndarray | None) -> Iterator[str]:
    scores, name = expit(logits[np.isfinite(logits)]), Path(job.source.name).name
    yield f"By the reward, people would accept {scores.mean():.0%} of {counted(len(scores), 'caption')} in {name}."
    if kept is not None and (chosen := expit(logits[kept & np.isfinite(logits)])).size:
        size = counted(len(chosen), "row")
        yield f"The job kept {size}, with a mean score of {chosen.mean():.2f} and a lowest of {chosen.min():.2f}."
    elif kept is not None:
        yield "The job kept none."
    if failed := len(logits) - len(scores):
        yield f"Rows that could not be scored: {failed:,}."


def _reasons(caption: str, explained: Mapping[str, Any], has_doubted_claims: bool) -> Iterator[str]:
    if explained["score"] < 0.5 or explained["well_formedness"] < 0.5:
        if is_cut_off(caption):
            yield "It stops in the middle of a phrase." if caption.strip() else "It is empty."
        elif repeats_a_phrase(caption) and explained["well_formedness"] < 0.9:
            yield "It repeats itself."
        elif explained["well_formedness"] < 0.5:
            yield "It does not read as an English caption."
    if has_doubted_claims:
        yield "The photo does not support the highlighted claim."
    elif explained["faithfulness"] < 0.5:
        yield "It fits the photo only loosely, or says little about it."
