"""CHAIR (Rohrbach et al., 2018): how many of the objects that captions name are not in their photos."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from vqar_reward.text.coco_words import ANIMALS, NOT_OBJECTS, SYNONYMS

_WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*")  # As in the Penn Treebank, "man-made" is one word, and so no man.
_IRREGULAR = {
    "calf": "calves",
    "child": "children",
    "goose": "geese",
    "knife": "knives",
    "man": "men",
    "mouse": "mice",
    "ox": "oxen",
    "person": "people",
    "thief": "thieves",
}


class Mention(NamedTuple):
    category: str
    start: int
    end: int


class Objects(NamedTuple):
    """A caption's objects against its photo's. An object that is named twice counts twice, as published."""

    named: list[Mention]
    present: set[str]

    @property
    def absent(self) -> list[Mention]:
        return [mention for mention in self.named if mention.category not in self.present]

    @property
    def recalled(self) -> set[str]:
        return self.present & {mention.category for mention in self.named}


def find_objects(
    caption: str, labelled: Collection[str], categories: Collection[str], references: Iterable[str] = ()
) -> Objects:
    """An object is present if it is `labelled` or if a reference caption names it."""
    referred = {mention.category for text in references for mention in mentions(text, categories)}
    return Objects(mentions(caption, categories), referred.union(labelled))


def chair(captions: Sequence[str], objects: Sequence[Collection[str]], categories: Collection[str]) -> float:
    """CHAIR-i: the share of named objects that their photo lacks. NaN if none is named."""
    named = 0
    absent = 0
    for caption, labelled in zip(captions, objects, strict=True):
        caption_objects = find_objects(caption, labelled, categories)
        named += len(caption_objects.named)
        absent += len(caption_objects.absent)
    return absent / named if named else math.nan


def mentions(caption: str, categories: Collection[str]) -> list[Mention]:
    """In reading order. The longest phrase wins, so a hot dog is no dog."""
    phrases, longest = _phrases(frozenset(categories))
    matches = list(_WORD.finditer(caption))
    caption_words = [match[0].lower() for match in matches]

    def phrase_at(first: int, size: int) -> str:
        """With its punctuation, across which there is no compound."""
        return " ".join(caption[matches[first].start() : matches[first + size - 1].end()].lower().split())

    named = []
    index = 0
    while index < len(caption_words):
        sizes = range(min(longest, len(caption_words) - index), 1, -1)
        size = next((size for size in sizes if phrase_at(index, size) in phrases), 1)
        phrase = phrase_at(index, size)
        is_toilet_seat = phrase in ("seat", "seats") and not {"toilet", "toilets"}.isdisjoint(caption_words)
        if (category := phrases.get(phrase, "")) in categories and not is_toilet_seat:
            named.append(Mention(category, matches[index].start(), matches[index + size - 1].end()))
        index += size
    return named


@cache
def _phrases(categories: frozenset[str]) -> tuple[Mapping[str, str], int]:
    """Every phrase with its category, which may be none of `categories`; and the most words in a phrase."""
    names = {word.replace("_", " "): category for category, words in SYNONYMS.items() for word in words.split()}
    names |= {f"{age} {animal}": animal for age in ("baby", "adult") for animal in ANIMALS}
    names |= dict.fromkeys(NOT_OBJECTS, "")
    names |= {category: category for category in (*SYNONYMS, *categories)}
    plurals = {plural: category for name, category in names.items() for plural in _plurals(name)}
    return plurals | names, max(len(name.split()) for name in names)


def _plurals(name: str) -> list[str]:
    if re.search(r"[^aeiou]y$", name):
        return [f"{name[:-1]}ies"]
    plurals = [name.removesuffix(end) + plural for end, plural in _IRREGULAR.items() if name.endswith(end)]
    plurals.append(f"{name}s")
    if name.endswith(("s", "x", "ch", "sh", "o")):
        plurals.append(f"{name}es")
    return plurals
