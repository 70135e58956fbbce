"""A long text's vector is mostly about its start, so a false claim late in it is judged on its own as well."""

import re

from torch import Tensor

from vqar_reward.scorers.encoders import windows

LONG_WORDS = 40
_LONGEST_SENTENCE, _WINDOW = 24, 12  # words
# Unrelated sentences lie near -7, and true ones that say little, such as "the lighting is soft", above this.
_UNRELATED = -4.0


def passages(text: str) -> list[str]:
    """The sentences of a long text, with run-on ones in overlapping pieces. A short text has none."""
    if len(text.split()) <= LONG_WORDS:
        return []
    sentences = [sentence.split() for sentence in re.split(r"[.!?;]+(?: |$)", text)]
    pieces = [piece for s in sentences for piece in (windows(s, _WINDOW) if len(s) > _LONGEST_SENTENCE else [s])]
    return list(dict.fromkeys(" ".join(piece) for piece in pieces if piece))


def unrelated_penalty(logits: Tensor) -> Tensor:
    """From each passage's logits, (passages, heads): how far the worst falls below what a true one can score."""
    return (logits.amin(0) - _UNRELATED).clamp(max=0)
