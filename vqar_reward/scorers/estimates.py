"""What a scorer makes of a caption besides its score."""

from typing import NamedTuple, TypedDict

import numpy as np

# The range of the labels that a fitted grade estimates. It can go past both ends.
WORST_GRADE, BEST_GRADE = 1.0, 10.0
FACTS = "true_facts", "false_facts", "filler"  # what labellers count in a caption


class Aspects(TypedDict):
    score: np.ndarray
    grade: np.ndarray
    true_facts: np.ndarray
    false_facts: np.ndarray
    fluency: np.ndarray


class Estimates(NamedTuple):
    """One value for each pair in every field, which is NaN where the scorer cannot tell."""

    grade: np.ndarray  # Of two captions of a photo, readers prefer the one with the higher.
    true_facts: np.ndarray  # distinct, specific things that it tells rightly
    false_facts: np.ndarray
    filler: np.ndarray  # the share of its words that tell nothing about the photo
    fluency: np.ndarray  # the probability that it is well-formed text

    @classmethod
    def of_grades(cls, grades: np.ndarray) -> "Estimates":
        """For a scorer that only orders captions."""
        return cls(grades, *np.full((len(cls._fields) - 1, len(grades)), np.nan, np.float32))

    def rows(self) -> list[dict[str, float]]:
        """A dictionary for each pair, without what is unknown."""
        rows = []
        for values in np.column_stack(self).tolist():
            rows.append({name: value for name, value in zip(self._fields, values, strict=True) if not np.isnan(value)})
        return rows


def as_aspects(scores: np.ndarray, estimates: Estimates) -> Aspects:
    return {
        "score": scores,
        "grade": estimates.grade,
        "true_facts": estimates.true_facts,
        "false_facts": estimates.false_facts,
        "fluency": estimates.fluency,
    }
