"""Synthetic captions that read well but are wrong or empty. Only the photo can tell them from the original."""

import random
import re
from collections.abc import Callable, Sequence

from vqar_reward.text.words import DETERMINERS

_COMMON_NOUNS = 400  # A wrong object is drawn from the most frequent nouns, so that its rarity does not give it away.
# Each word is exchanged for another of its group.
_ATTRIBUTES = ["red blue green yellow black white brown pink purple orange", "small large", "young old", "little big"]
_COUNTS = ["two three four five six"]
_RELATIONS = ["on under", "in outside", "behind before", "over under", "up down", "into from", "sitting standing lying"]
_VAGUE = ["a photo of something", "a picture of a scene", "something is happening", "there is a thing", "an image"]

Words = list[str]


class Falsifier:
    """`nouns` are in order of frequency. Captions must be normalised."""

    def __init__(self, nouns: Sequence[str], rng: random.Random) -> None:
        self._nouns = set(nouns)
        self._common = list(nouns[:_COMMON_NOUNS])
        self._rng = rng
        self.kinds: dict[str, Callable[[Words], Words]] = {
            "wrong object": self._wrong_object,
            "added object": self._added_object,
            "wrong attribute": lambda text: self.exchange(text, _ATTRIBUTES),
            "wrong count": lambda text: self.exchange(text, _COUNTS),
            "wrong relation": lambda text: self.exchange(text, _RELATIONS),
            "swapped roles": self._swapped_roles,
            "subject only": self._subject_only,
            "vague": lambda text: rng.choice(_VAGUE).split(),
        }

    def falsify(self, caption: str, kind: str) -> str:
        """An edited copy, or the caption itself where this kind of edit does not apply."""
        text = caption.split()
        edited = self.kinds[kind](text)
        return caption if edited == text else with_right_articles(edited)

    def exchange(self, text: Words, groups: Sequence[str]) -> Words:
        """Replace one word by another of its group that the caption does not hold."""
        options: list[tuple[int, str]] = []
        for group in map(str.split, groups):
            for index, word in enumerate(text):
                if word in group:
                    options += [(index, other) for other in group if other not in text]
        if not options:
            return text
        index, replacement = self._rng.choice(options)
        return [*text[:index], replacement, *text[index + 1 :]]

    def _heads(self, text: Words) -> list[int]:
        """The places of the nouns that no other noun follows: "ball" in "a tennis ball"."""
        is_noun = [word in self._nouns for word in text] + [False]
        return [index for index in range(len(text)) if is_noun[index] and not is_noun[index + 1]]

    def _absent(self, text: Words, plural: bool) -> Words:
        """One common noun that the caption does not hold, or none if there is no such noun."""
        fitting = [noun for noun in self._common if noun.endswith("s") == plural and noun not in text]
        return self._rng.sample(fitting, min(1, len(fitting)))

    def _wrong_object(self, text: Words) -> Words:
        if not (heads := self._heads(text)):
            return text
        index = self._rng.choice(heads)
        noun = self._absent(text, plural=text[index].endswith("s")) or [text[index]]
        return text[:index] + noun + text[index + 1 :]

    def _added_object(self, text: Words) -> Words:
        noun = self._absent(text, plural=False)
        if not noun:
            return text
        link = self._rng.choice(["with a", "next to a", "near a", "beside a"])
        return [*text, *link.split(), *noun]

    def _swapped_roles(self, text: Words) -> Words:
        heads = [index for index in self._heads(text) if DETERMINERS & set(text[max(0, index - 2) : index])]
        if len(heads) < 2:
            return text
        first = heads[0]
        other = self._rng.choice(heads[1:])
        swapped = list(text)
        swapped[first], swapped[other] = text[other], text[first]
        return swapped

    def _subject_only(self, text: Words) -> Words:
        heads = self._heads(text)
        return text[: heads[0] + 1] if heads else text


def with_right_articles(text: Words) -> str:
    return re.sub(r"\ban? (?=([a-z]))", lambda match: "an " if match[1] in "aeiou" else "a ", " ".join(text))
