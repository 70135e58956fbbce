"""How many true and false facts and claims some captions hold, by a verifier's count."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from vqar_reward.data.claims import LabelledCaption
from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import each_pair
from vqar_reward.errors import InputError
from vqar_reward.report.document import Term
from vqar_reward.runtime import batched
from vqar_reward.scorers.base import AT_ONCE, Scorer
from vqar_reward.stats.corrected import corrected_count
from vqar_reward.stats.intervals import MIN_PHOTOS, Interval
from vqar_reward.text.health import repeats_a_phrase, without_cut_ending
from vqar_reward.text.verdicts import Verdict, shares

logger = logging.getLogger(__name__)

FACT_TERMS = {
    "true_facts": Term("True facts", "Distinct, specific things that a caption tells rightly, as estimated."),
    "false_facts": Term("False facts", "Things in it that are wrong or absent, as estimated."),
    "filler": Term("Filler", "The share of its words that tell nothing about the photo, as estimated."),
}
TERMS = FACT_TERMS | {
    "true_claims": Term("True claims", "Sentences and clauses in a caption. Vague ones and repeats do not count."),
    "false_claims": Term("False claims", "In a caption. Each claim counts by its probability."),
    "cut_off": Term("Cut off", "The share of captions whose last sentence is unfinished. It is checked as it is."),
    "loops": Term("Loops", "The share that repeat a phrase or a sentence. A claim that comes again counts once."),
}


class Checked(NamedTuple):
    photo: Photo
    caption: str
    verdicts: list[Verdict]
    estimates: Mapping[str, float] = {}  # Only a reward with a fitted grade has those of `FACT_TERMS`.
    error: str | None = None


def check_claims(verifier: Scorer, photos: Sequence[Photo], captions: Sequence[str]) -> list[Checked]:
    """A caption that cannot be checked has its `error`. It raises if none can."""

    def check(photos: list[Photo], captions: list[str]) -> list[Checked]:
        verdicts = verifier.ability("verdicts")(photos, captions)
        estimates = verifier.estimates(photos, captions).rows() if verifier.has_fitted_grade else [{}] * len(photos)
        return list(map(Checked, photos, captions, verdicts, estimates))

    pairs = list(zip(photos, captions, strict=True))
    verifier.announce(captions)
    chunks = batched(tqdm(pairs, "Checking claims", unit=" captions", delay=2), AT_ONCE)
    results = [result for chunk in chunks for result in each_pair(check, chunk)]
    found = [
        Checked(*pair, [], error=result) if isinstance(result, str) else result
        for pair, result in zip(pairs, results, strict=True)
    ]
    if all(one.error for one in found):
        raise InputError(f"No caption's claims could be checked. {found[0].error} --no-claims needs no photos.")
    return found


def claim_counts(checked: Sequence[Checked]) -> dict[str, np.ndarray]:
    """For each of `TERMS` that is known, every caption's part and whole, as `Witnesses.measure` gives them."""
    true_claims, false_claims = np.transpose([shares(one.verdicts).sum(0) for one in checked])
    parts: dict[str, Any] = {
        name: [one.estimates.get(name, 0.0) for one in checked]
        for name in FACT_TERMS
        if any(name in one.estimates for one in checked)
    }
    parts["true_claims"] = true_claims
    parts["false_claims"] = false_claims
    parts["cut_off"] = [without_cut_ending(one.caption) != one.caption for one in checked]
    parts["loops"] = [repeats_a_phrase(one.caption) for one in checked]
    is_counted = np.array([not one.error for one in checked], dtype=float)
    return {name: np.column_stack([part * is_counted, is_counted]) for name, part in parts.items()}


def corrected_counts(
    checked: Sequence[Checked], labelled: Sequence[LabelledCaption]
) -> tuple[dict[str, Interval], int]:
    """True and false claims in a caption, given labels of a random part of them; and how many labels that is."""
    known = {
        (Path(caption.photo.name).name, caption.caption, one.claim.start, one.claim.end): one.label
        for caption in labelled
        for one in caption.claims
    }
    checked = [one for one in checked if not one.error]
    photos = [one.photo.name for one in checked]
    labels = [
        [known.get((Path(one.photo.name).name, one.caption, v.claim.start, v.claim.end)) for v in one.verdicts]
        for one in checked
    ]
    used = sum(label is not None for own in labels for label in own)
    if (count := len({photo for photo, own in zip(photos, labels, strict=True) if any(own)})) < MIN_PHOTOS:
        raise InputError(
            f"The labels match claims about {count} of these photos, and a correction needs {MIN_PHOTOS}. "
            "Label more of the claims that `check` writes to claims.jsonl, and leave their spans as they are."
        )
    if used < len(known):
        logger.warning(
            "%d of the %d labels are of no claim of these captions, and are left out.", len(known) - used, len(known)
        )
    predicted = [shares(one.verdicts) for one in checked]
    figures = {}
    for column, kind in enumerate(("true", "false")):
        targets = [np.array([np.nan if label is None else label == kind for label in own], float) for own in labels]
        figures[f"{kind}_claims"] = corrected_count([own[:, column] for own in predicted], targets, photos)
    return figures, used
