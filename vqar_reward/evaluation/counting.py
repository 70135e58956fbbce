"""How many true and false claims some captions make, by a verifier's count."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from vqar_reward.data.claims import LabelledCaption
from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import each_pair
from vqar_reward.errors import InputError
from vqar_reward.report.document import Term
from vqar_reward.runtime import batched
from vqar_reward.scorers.base import Scorer
from vqar_reward.stats.corrected import corrected_count
from vqar_reward.stats.intervals import MIN_PHOTOS, Interval
from vqar_reward.text.health import repeats_a_phrase, without_cut_ending
from vqar_reward.text.verdicts import Verdict, shares

logger = logging.getLogger(__name__)

TERMS = {
    "true_claims": Term("True claims", "In a caption. Vague claims and repeats do not count."),
    "false_claims": Term("False claims", "In a caption. Each claim counts by its probability."),
    "cut_off": Term("Cut off", "The share of captions whose last sentence is unfinished. It counts as no claim."),
    "loops": Term("Loops", "The share that repeat a phrase or a sentence. A claim that comes again counts once."),
}
_AT_ONCE = 256  # captions


class Checked(NamedTuple):
    photo: Photo
    caption: str
    verdicts: list[Verdict]  # on its finished sentences
    error: str | None = None


def check_claims(verifier: Scorer, photos: Sequence[Photo], captions: Sequence[str]) -> list[Checked]:
    """A caption that cannot be checked has its `error`. It raises if none can."""
    pairs = list(zip(photos, map(without_cut_ending, captions), strict=True))
    verifier.announce(text for _, text in pairs)
    chunks = batched(tqdm(pairs, "Checking claims", unit=" captions", delay=2), _AT_ONCE)
    results = [result for chunk in chunks for result in each_pair(verifier.ability("verdicts"), chunk)]
    found = [
        Checked(photo, caption, *(([], result) if isinstance(result, str) else (result, None)))
        for photo, caption, result in zip(photos, captions, results, strict=True)
    ]
    if all(one.error for one in found):
        raise InputError(f"No caption's claims could be checked. {found[0].error} --no-claims needs no photos.")
    return found


def claim_counts(checked: Sequence[Checked]) -> dict[str, np.ndarray]:
    """For each of `TERMS`, every caption's part and whole, as `Witnesses.measure` gives them."""
    rows = [
        (*shares(one.verdicts).sum(0), without_cut_ending(one.caption) != one.caption, repeats_a_phrase(one.caption))
        for one in checked
    ]
    counts = np.array([not one.error for one in checked], dtype=float)
    return {
        name: np.column_stack([part * counts, counts]) for name, part in zip(TERMS, np.transpose(rows), strict=True)
    }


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
