"""A long text's vector is unsteady and mostly about its start, so the fast reward reads such a text in pieces."""

import re
from itertools import pairwise

from torch import Tensor

from vqar_reward.scorers.encoders import windows
from vqar_reward.text.claims import claim_texts

LONG_WORDS = 40
_RAMP = 8  # words, over which the pieces take over from the whole
_LONGEST_SENTENCE, _WINDOW = 24, 12  # words
# Unrelated sentences lie near -7, and true ones that say little, such as "the lighting is soft", above this.
OFF_TOPIC = -4.0


def length_share(text: str) -> float:
    """From 0 for a text that is read whole to 1 for one that is read in pieces."""
    return min(1.0, max(0.0, (len(text.split()) - LONG_WORDS) / _RAMP))


def stretches(text: str) -> list[str]:
    """Each two neighbouring claims. A later sentence alone often lacks its subject."""
    return [". ".join(pair) for pair in pairwise(claim_texts(text))] or [text]


def passages(text: str) -> list[str]:
    """The sentences, with run-on ones in overlapping pieces."""
    sentences = [sentence.split() for sentence in re.split(r"[.!?;]+(?: |$)", text)]
    pieces = [piece for s in sentences for piece in (windows(s, _WINDOW) if len(s) > _LONGEST_SENTENCE else [s])]
    return list(dict.fromkeys(" ".join(piece) for piece in pieces if piece)) or [text]


def unrelated_penalty(logits: Tensor) -> Tensor:
    """From each passage's logits, (passages, heads): how far the worst falls below what a true one can score."""
    return (logits.amin(0) - OFF_TOPIC).clamp(max=0)
