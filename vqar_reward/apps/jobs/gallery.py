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

_SHOWN_PAIRS = 12  # from each end
_SHOWN_FAILURES = 50
_FORM_COST = 0.9  # Form is a reason only if it left less than this share of the score that the content earned.


def write_gallery(job: Job, logits: np.ndarray, reward: Scorer, path: Path, kept: np.ndarray | None = None) -> None:
    """`kept` marks the rows that a filter or a reranking chose."""
    scored_count = np.isfinite(logits).sum()  # Failed rows are NaN, which sorts last.
    order = np.argsort(-logits, kind="stable")[:scored_count].tolist()
    sections = {"Every pair, from the highest score to the lowest": order}
    if len(order) > 2 * _SHOWN_PAIRS:
        sections = {"The highest scores": order[:_SHOWN_PAIRS], "The lowest scores": order[::-1][:_SHOWN_PAIRS]}
    shown = {index for indices in sections.values() for index in indices}
    records = {index: row.record for index, row in enumerate(job) if index in shown}

    gives_verdicts = reward.checks_truth and isinstance(reward, ClaimVerifier)

    def card(index: int) -> Card:
        photo = job.photo(records[index])
        caption = records[index].caption
        label = f"Score {expit(logits[index]):.2f}, row {records[index].row}"
        if kept is not None:
            label += ", kept" if kept[index] else ", not kept"
        if not isinstance(reward, Explainer):
            checked = check_claims(reward, [photo], [caption])[0] if gives_verdicts else None
            if not isinstance(checked, Checked):
                return Card(photo, [(label, caption)])
            why = " ".join(_findings(checked))
            return Card(photo, [(label, marked(caption, checked.doubted_phrases)), ("Why", why)])
        explained = reward.explain(photo, caption)
        doubted = [(claim["start"], claim["end"]) for claim in explained["claims"] if claim["score"] < SUPPORTED]
        why = " ".join(_reasons(caption, explained, len(doubted), reward.checks_truth))
        lines: list[tuple[str, str]] = [(label, marked(caption, doubted))]
        if why:
            lines.append(("Why", why))
        return Card(photo, lines)

    report = Report("Caption scores", _answer(job, logits, kept, reward))
    report.paragraph(
        f"A score orders captions as their {reward.kind} does, and is no probability."
        if isinstance(reward, ByClaims)
        else "A score is the reward's estimate of the probability that a person accepts the caption."
    )
    if isinstance(reward, Explainer) or gives_verdicts:
        report.paragraph("Highlights and reasons show what the reward doubted. It errs too, so look at the photo.")
    for title, indices in sections.items():
        if indices:
            report.heading(title)
            report.gallery(map(card, indices))
    if failed := list(islice((row for row in job if row.error), _SHOWN_FAILURES)):
        which = "Rows" if len(failed) < _SHOWN_FAILURES else f"The first {_SHOWN_FAILURES} rows"
        report.heading(f"{which} that failed")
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
    if kept is not None:
        chosen = expit(logits[kept & np.isfinite(logits)])
        if chosen.size:
            size = counted(len(chosen), "row")
            yield f"The job kept {size}, with a mean score of {chosen.mean():.2f} and a lowest of {chosen.min():.2f}."
        else:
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
