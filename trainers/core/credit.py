"""From what each word of a caption earned, to what each of its tokens did."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from vqar_reward.text.verdicts import Credit


def token_credits(caption: str, credits: Sequence[Credit], pieces: Sequence[str]) -> np.ndarray:
    """`pieces` are the caption's tokens, each decoded alone. A word's tokens share its credit by their letters.

    Decoders add and drop spaces and marks, and never letters or digits, so counting those matches the two up.
    """
    before = [0, *accumulate(char.isalnum() for char in caption)]  # the letters before each place in the caption
    by_letter = np.zeros(before[-1])
    for start, end, value in credits:
        by_letter[before[start] : before[end]] += value / max(1, before[end] - before[start])
    edges = np.cumsum([0, *(sum(char.isalnum() for char in piece) for piece in pieces)])
    # A letter that is split over several tokens shows in none of them. Stretching keeps the total and the order.
    edges = edges * len(by_letter) / max(1, edges[-1])
    return np.diff(np.interp(edges, np.arange(len(by_letter) + 1), np.cumsum([0, *by_letter])))
