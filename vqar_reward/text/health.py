"""Signs that a captioner has degenerated, read from the text alone."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from vqar_reward.text.sentences import all_sentences, ends_with_a_stop, is_heading, whole_sentences
from vqar_reward.text.words import FUNCTION_WORDS, words

_NEVER_LAST = frozenset("a an the and or".split())
_LAST_ONLY_WITH_A_STOP = frozenset("of with in on at to is are his their".split())
_WORN = re.compile(r"\b(?:with|has|have|having)(?: (?!\w+ing )\w+){1,3} on$")  # "a man with his hat on"
_LINKS = frozenset("and with in on of".split())
# words
_LONGEST_LOOP = 16
_SHORTEST_SENTENCE = 3


def repeats_a_phrase(caption: str) -> bool:
    """Whether it loops: a sentence comes twice, or within one a phrase follows itself or comes three times.

    Prose returns to its subjects, so a phrase that merely occurs again is no loop.
    """
    texts = [caption[start:end] for start, end in all_sentences(caption)]
    sentences = [tuple(words(text)) for text in texts if not is_heading(text)]
    again = (
        count >= (2 if len(text) >= _SHORTEST_SENTENCE else 3) for text, count in Counter(sentences).items() if text
    )
    return any(again) or any(map(_loops, sentences))


def _loops(text: tuple[str, ...]) -> bool:
    phrases = Counter(pair for pair in pairwise(text) if FUNCTION_WORDS.isdisjoint(pair))
    if max(phrases.values(), default=0) >= 3:
        return True
    for start in range(len(text)):
        for end in range(start + 1, min(start + _LONGEST_LOOP, len(text) - 1) + 1):
            phrase = text[start:end]
            link = text[end : end + 1] if text[end] in _LINKS else ()
            times = 1 if len(phrase) > 1 and not FUNCTION_WORDS.issuperset(phrase) else 2  # not "hand in hand"
            linked = (link + phrase) * times
            after = end + len(link + phrase) * times
            is_whole = FUNCTION_WORDS.issuperset(text[after : after + 1])  # not "a train on a train track"
            if text[end : end + len(phrase) * times] == phrase * times or (text[end:after] == linked and is_whole):
                return True
    return False


def is_cut_off(caption: str) -> bool:
    """The caption is empty, or ends on a word that needs another after it."""
    text = words(caption)
    if not text or text[-1] in _NEVER_LAST:
        return not (caption.rstrip(".").endswith(" A") and not caption.isupper())  # "the letter A"
    return text[-1] in _LAST_ONLY_WITH_A_STOP and not (ends_with_a_stop(caption) or _WORN.search(" ".join(text[-6:])))


def without_cut_ending(caption: str) -> str:
    """Without a last sentence that stops in mid-phrase, or that lacks the stop which the one before it has."""
    spans = all_sentences(caption)
    if not spans:
        return caption
    last = caption[slice(*spans[-1])]
    before = caption[: spans[-1][0]].rstrip(" \r\n")
    if is_cut_off(last) or (ends_with_a_stop(before) and not before[-2:-1].isdigit() and not ends_with_a_stop(last)):
        return whole_sentences(caption[: spans[-1][0]])
    return caption


def diversity(captions: Sequence[str]) -> float:
    """The share of word pairs that are distinct. It falls as captions are added, so compare sets of one size."""
    bigrams = [pair for caption in captions for pair in pairwise(words(caption))]
    return len(set(bigrams)) / max(1, len(bigrams))
