"""Signs that a captioner has degenerated, read from the text alone."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from vqar_reward.text.language import ENGLISH, language_of
from vqar_reward.text.sentences import all_sentences, ends_with_a_stop, is_heading, whole_sentences
from vqar_reward.text.words import FUNCTION_WORDS, words

_NEVER_LAST = frozenset("a an the and or".split())
_LAST_ONLY_WITH_A_STOP = frozenset("of with in on at to is are his their".split())
_WORN = re.compile(r"\b(?:with|has|have|having)(?: (?!\w+ing )\w+){1,3} on$")  # "a man with his hat on"
_LINKS = frozenset("and with in on of".split())
_LONGEST_LOOP = 16  # words, which bounds the search for a phrase that follows itself
_SHORTEST_SENTENCE = 3  # words. A shorter sentence is a loop only when it comes three times.


def repeats_a_phrase(caption: str) -> bool:
    """Whether it loops: a sentence comes twice, or within one a phrase follows itself or comes three times.

    Prose returns to its subjects, so a phrase that merely occurs again is no loop.
    """
    texts = [caption[start:end] for start, end in all_sentences(caption)]
    sentences = [tuple(words(text)) for text in texts if not is_heading(text)]
    for sentence, count in Counter(sentences).items():
        too_often = 2 if len(sentence) >= _SHORTEST_SENTENCE else 3
        if sentence and count >= too_often:
            return True
    return any(map(_loops, sentences))


def _loops(text: tuple[str, ...]) -> bool:
    phrases = Counter(pair for pair in pairwise(text) if FUNCTION_WORDS.isdisjoint(pair))
    if max(phrases.values(), default=0) >= 3:
        return True
    for start in range(len(text)):
        for end in range(start + 1, min(start + _LONGEST_LOOP, len(text) - 1) + 1):
            phrase = text[start:end]
            link = text[end : end + 1] if text[end] in _LINKS else ()
            times = 1 if len(phrase) > 1 and not FUNCTION_WORDS.issuperset(phrase) else 2  # not "hand in hand"
            repeat = phrase * times
            if text[end : end + len(repeat)] == repeat:
                return True
            linked_repeat = (link + phrase) * times
            after = end + len(linked_repeat)
            is_whole = FUNCTION_WORDS.issuperset(text[after : after + 1])  # not "a train on a train track"
            if text[end:after] == linked_repeat and is_whole:
                return True
    return False


def is_cut_off(caption: str) -> bool:
    """The caption is empty, or ends on an English word that needs another after it."""
    return _dangles(caption) and language_of(caption) == ENGLISH  # "Er hat eine Jacke an" is whole.


def _dangles(caption: str) -> bool:
    text = words(caption)
    if not text or text[-1] in _NEVER_LAST:
        return not (caption.rstrip(".").endswith(" A") and not caption.isupper())  # "the letter A"
    if text[-1] not in _LAST_ONLY_WITH_A_STOP or ends_with_a_stop(caption):
        return False
    return not _WORN.search(" ".join(text[-6:]))


def without_cut_ending(caption: str) -> str:
    """Without a last sentence that stops in mid-phrase, or that lacks the stop which the one before it has."""
    spans = all_sentences(caption)
    if not spans:
        return caption
    start, end = spans[-1]
    last = caption[start:end]
    before = caption[:start].rstrip(" \r\n")
    follows_a_stop = ends_with_a_stop(before) and not before[-2:-1].isdigit()  # "2." may only number a list's item.
    if is_cut_off(last) or (follows_a_stop and not ends_with_a_stop(last)):
        return whole_sentences(caption[:start])
    return caption


def diversity(captions: Sequence[str]) -> float:
    """The share of word pairs that are distinct. It falls as captions are added, so compare sets of one size."""
    bigrams = [pair for caption in captions for pair in pairwise(words(caption))]
    return len(set(bigrams)) / max(1, len(bigrams))
