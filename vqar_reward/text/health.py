"""Signs that a captioner has degenerated, read from the text alone."""

from collections.abc import Sequence
from itertools import pairwise

from vqar_reward.text.words import content_words, words

_DANGLING = frozenset("a an the and or of with in on at to is are his their".split())


def repeats_a_phrase(caption: str) -> bool:
    """Two words in a row, at least one of which claims something, occur twice."""
    bigrams = [pair for pair in pairwise(words(caption)) if content_words(" ".join(pair))]
    return len(set(bigrams)) < len(bigrams)


def is_cut_off(caption: str) -> bool:
    """The caption is empty, or ends on a word that needs another after it."""
    return _DANGLING.issuperset(words(caption)[-1:])


def diversity(captions: Sequence[str]) -> float:
    """The share of word pairs that are distinct. It falls as captions are added, so compare sets of one size."""
    bigrams = [pair for caption in captions for pair in pairwise(words(caption))]
    return len(set(bigrams)) / max(1, len(bigrams))
