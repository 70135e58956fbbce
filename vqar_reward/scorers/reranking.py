"""Choose among each photo's candidate captions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_reward.scorers.estimates import Aspects
from vqar_reward.scorers.gate import Gate

LIKELIHOOD_WEIGHT = 0.0  # By default the grade alone chooses.


class Candidate(TypedDict):
    index: int  # among the photo's captions, as they were given
    caption: str
    score: float
    grade: float
    log_prob: float | None  # the captioner's, for each token


class Choice(TypedDict):
    caption: str | None  # None where it abstains
    score: float
    grade: float
    candidates: list[Candidate]  # best first


@dataclass(frozen=True)
class Bar:
    """What a caption must clear to be chosen."""

    threshold: float | None = None
    gate: Gate | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and self.gate:
            raise InputError("The gate has a threshold of its own. Pass either threshold or gate.")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InputError(f"The threshold is a probability from 0 to 1, got {self.threshold}.")

    def choice(self, ranked: list[Candidate]) -> Choice:
        """A gate meets only the best. Its promise is for captions like the rated ones, which a runner-up is not."""
        eligible = ranked[:1] if self.gate else ranked
        threshold = self.gate.threshold if self.gate else self.threshold or 0
        passing = [candidate for candidate in eligible if candidate["score"] >= threshold]
        best = (passing or ranked)[0]
        caption = best["caption"] if passing else None
        return {"caption": caption, "score": best["score"], "grade": best["grade"], "candidates": ranked}


def choose(
    aspects_of: Callable[[list[Photo], Sequence[str]], Aspects],
    photos: Sequence[Photo],
    captions: Sequence[str],
    log_probs: Sequence[float] | None,
    likelihood_weight: float,
    bar: Bar,
) -> list[Choice]:
    """`captions` hold an equal share for each photo, in photo order."""
    if not photos and not captions:
        return []
    if not photos or not captions or len(captions) % len(photos):
        raise InputError(f"{len(captions)} captions cannot be divided evenly among {len(photos)} photos.")
    if likelihood_weight and log_probs is None:
        raise InputError(
            "likelihood_weight needs the beams' scores. Pass `generate` "
            "return_dict_in_generate=True and output_scores=True, or use `best_captions`."
        )
    count = len(captions) // len(photos)
    aspects = aspects_of([photo for photo in photos for _ in range(count)], captions)
    choices = []
    for first in range(0, len(captions), count):
        rows = slice(first, first + count)
        own_log_probs = None if log_probs is None else log_probs[rows]
        ranked = best_first(
            captions[rows], aspects["score"][rows], aspects["grade"][rows], own_log_probs, likelihood_weight
        )
        choices.append(bar.choice(ranked))
    return choices


def best_first(
    captions: Sequence[str],
    scores: np.ndarray,
    grades: np.ndarray,
    log_probs: Sequence[float] | None = None,
    likelihood_weight: float = 0.0,
) -> list[Candidate]:
    """One photo's candidates, by grade + weight * log_prob. Ties keep their order."""
    merits = grades + likelihood_weight * np.array(log_probs) if likelihood_weight else grades
    return [
        {
            "index": index,
            "caption": captions[index],
            "score": float(scores[index]),
            "grade": float(grades[index]),
            "log_prob": None if log_probs is None else log_probs[index],
        }
        for index in np.argsort(-merits, kind="stable").tolist()
    ]
