"""A finished job's highest and lowest scores, each with what the reward doubted."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from vqar_reward.apps.jobs.scoring import Job
from vqar_reward.claims.verdicts import SUPPORTED, labels_of
from vqar_reward.evaluation.counting import Checked, check_claims
from vqar_reward.report.document import Card, Report, Term, counted, marked
from vqar_reward.scorers.capabilities import Explainer
from vqar_reward.scorers.claim_verifier import ByClaims, ClaimVerifier
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.text.health import is_cut_off, repeats_a_phrase

_PAIRS = 12
_FAILURES = 50
_FORM_COST = 0.9  # Form is a reason only if it left less than this share of the score that the content earned.


def write_gallery(job: Job, logits: np.ndarray, reward: Scorer, path: Path, kept: np.ndarray | None = None) -> None:
    """`kept` marks the rows that a filter or a reranking chose."""
    order = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()].tolist()
    ends = {"Every pair, from the highest score to the lowest": order}
    if len(order) > 2 * _PAIRS:
        ends = {"The highest scores": order[:_PAIRS], "The lowest scores": order[::-1][:_PAIRS]}
    records = {at: row.record for at, row in enumerate(job) if any(at in rows for rows in ends.values())}

    gives_verdicts = reward.checks_truth and isinstance(reward, ClaimVerifier)

    def card(at: int) -> Card:
        photo = job.photo(records[at])
        caption = records[at].caption
        label = f"Score {expit(logits[at]):.2f}, row {records[at].row}"
        label += "" if kept is None else ", kept" if kept[at] else ", not kept"
        if not isinstance(reward, Explainer):
            checked = check_claims(reward, [photo], [caption])[0] if gives_verdicts else None
            if not isinstance(checked, Checked):
                return Card(photo, [(label, caption)])
            return Card(
                photo, [(label, marked(caption, checked.doubted_phrases)), ("Why", " ".join(_findings(checked)))]
            )
        explained = reward.explain(photo, caption)
        doubted = [(claim["start"], claim["end"]) for claim in explained["claims"] if claim["score"] < SUPPORTED]
        why = " ".join(_reasons(caption, explained, len(doubted), reward.checks_truth))
        return Card(photo, [(label, marked(caption, doubted)), *[("Why", why)] * bool(why)])

    report = Report("Caption scores", _answer(job, logits, kept, reward))
    report.paragraph(
        f"A score orders captions as their {reward.kind} does, and is no probability."
        if isinstance(reward, ByClaims)
        else "A score is the reward's estimate of the probability that a person accepts the caption."
    )
    if isinstance(reward, Explainer) or gives_verdicts:
        report.paragraph("Highlights and reasons show what the reward doubted. It errs too, so look at the photo.")
    for title, rows in ends.items():
        if rows:
            report.heading(title)
            report.gallery(map(card, rows))
    if failed := list(islice((row for row in job if row.error), _FAILURES)):
        report.heading("Rows that failed" if len(failed) < _FAILURES else f"The first {_FAILURES} rows that failed")
        report.table(["Row, and the cause"], [[Term(f"Row {row.record.row}", row.error or "")] for row in failed])
    report.paragraph(f"The reward is {reward.description}.")
    report.write(path)


def _answer(job: Job, logits: np.ndarray, kept: np.ndarray | None, reward: Scorer) -> Iterator[str]:
    scores = expit(logits[np.isfinite(logits)])
    name = Path(job.source.name).name
    captions = f"{counted(len(scores), 'caption')} in {name}"
    if isinstance(reward, ByClaims):
        yield f"By the {reward.kind}, the mean score of {captions} is {scores.mean():.2f}."
    else:
        yield f"By the reward, people would accept {scores.mean():.0%} of {captions}."
    if len(scores) > 1:
        yield f"Scores run from {scores.min():.2f} to {scores.max():.2f}."
    if kept is not None and (chosen := expit(logits[kept & np.isfinite(logits)])).size:
        size = counted(len(chosen), "row")
        yield f"The job kept {size}, with a mean score of {chosen.mean():.2f} and a lowest of {chosen.min():.2f}."
    elif kept is not None:
        yield "The job kept none."
    if failed := len(logits) - len(scores):
        yield f"Rows that could not be scored: {failed:,}."
    if not reward.checks_truth:
        yield (
            "This reward checks no claim, so it cannot see a false detail, such as a wrong colour or count, in a "
            "caption that fits the topic. For that, use --model strict."
        )


def _findings(checked: Checked) -> Iterator[str]:
    """What a grade or a tally follows from."""
    facts = checked.estimates
    if "true_facts" in facts:
        yield (
            f"It tells about {facts['true_facts']:.1f} true facts and {facts['false_facts']:.1f} false ones, "
            f"and {facts['filler']:.0%} of its words are filler."
        )
    labels = Counter(labels_of(checked.verdicts))
    kinds = {"true": "true", "false": "doubted", "vague": "vague", "repeat": "said before"}
    counts = ", ".join(f"{labels[label]} {kind}" for label, kind in kinds.items() if labels[label])
    yield f"It makes {counted(labels.total(), 'claim')}: {counts}." if counts else "It makes no claim."
    if phrases := [f"\u201c{checked.caption[start:end]}\u201d" for start, end in checked.doubted_phrases]:
        yield f"The reward doubts {', '.join(phrases)}."
    if facts.get("fluency", 1.0) < 0.5:
        yield "The form critic doubts its wording."


def _reasons(caption: str, explained: Mapping[str, Any], doubted_claims: int, checks_truth: bool) -> Iterator[str]:
    score = explained["score"]
    form = explained["well_formedness"]
    if score < _FORM_COST * explained["faithfulness"] and min(score, form) < 0.5:
        if is_cut_off(caption):
            yield "It seems to stop in the middle of a phrase." if caption.strip() else "It is empty."
        elif repeats_a_phrase(caption):
            yield "It seems that it repeats itself."
        else:
            yield "The form critic doubts its wording, which lowers the score. It also doubts rare but sound phrases."
    if doubted_claims:
        claims = "the highlighted claim" if doubted_claims == 1 else "each highlighted claim"
        yield f"The reward doubts that {claims} is {'true' if checks_truth else 'about this photo'}."
    elif explained["faithfulness"] < 0.5:
        yield "It may fit the photo only loosely, or say little about it."
