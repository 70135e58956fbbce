"""Synthetic examples for the form critic: general ways of breaking a caption.

The edits are the basic ones on a sequence (insert, delete, copy, move, cut), not a list of known tricks.
"""

import random
import string
from collections.abc import Callable, Sequence

from vqar_reward.text.words import DETERMINERS, FUNCTION_WORDS, content_words, normalise

_WEB_WORDS = "stock photo royalty free image hd 4k high resolution quality best wallpaper jpg copyright alt www".split()
_LINKS = "and or but of with in on at to from for into onto while as is are near by has who which".split()
_SYLLABLES = [first + vowel for first in ["", *"bdfgklmnprstvz", "ff", "fl", "tr"] for vowel in "aaeiou"]
_ENDINGS = ["", "", "d", "ed", "s", "n", "t", "y", "k", "x"]
_BLIP_JUNK = "arafed araffe araffes araffed arafy".split()  # A published BLIP starts so without its prefix.
_CANNOT_END = DETERMINERS - {"her", "another", "this", "that"} | frozenset(_LINKS)

Words = list[str]


class Editor:
    """Draws its inserted words from `captions`, which must be normalised."""

    def __init__(self, captions: Sequence[str], rng: random.Random) -> None:
        self._captions = captions
        self._rng = rng
        self._distinct = sorted({word for caption in captions for word in content_words(caption)}) or ["thing"]
        self._known = set(self._distinct) | FUNCTION_WORDS
        self.kinds: dict[str, Callable[[Words], Words]] = {
            "keywords": self._keywords,
            "boilerplate": self._boilerplate,
            "repetition": self._repetition,
            "cut off": self._cut_off,
            "shortened": self._shortened,
            "shuffled": self._shuffled,
            "inserted": self._inserted,
            "deleted": self._deleted,
            "junk word": self._junk_word,
        }

    def damage(self, caption: str, kind: str | None = None) -> str:
        """A malformed copy, or the caption itself where this kind of edit does not apply."""
        edit = self.kinds[kind or self._rng.choice([*self.kinds, "junk word"])]  # That fault has the most forms.
        return normalise(" ".join(edit(caption.split())))

    def _any_words(self, count: int) -> Words:
        return [self._rng.choice(self._rng.choice(self._captions).split()) for _ in range(count)]

    def _attach(self, text: Words, extra: Words) -> Words:
        rng = self._rng
        glue = f" {rng.choice(['and', 'and', rng.choice(_LINKS)])} "
        joined = rng.choice([" ", " ", ", ", glue]).join(extra)
        mark = rng.choice(["", "", "", ",", ".", ";", ":", " -", " |"])
        if glue in joined and rng.random() < 0.7:
            mark = glue
        parts = [" ".join(text), joined]
        first, second = parts if rng.random() < 0.85 else parts[::-1]
        return f"{first}{mark} {second}".split()

    def _keywords(self, text: Words) -> Words:
        sources = self._rng.choices(self._captions, k=self._rng.randint(2, 7))
        return self._attach(text, [self._rng.choice(content_words(source) or self._distinct) for source in sources])

    def _boilerplate(self, text: Words) -> Words:
        source = self._rng.choice([_WEB_WORDS, self._distinct])
        return self._attach(text, self._rng.choices(source, k=self._rng.randint(2, 6)))

    def _repetition(self, text: Words) -> Words:
        rng = self._rng
        end = rng.choice([len(text), rng.randint(1, len(text))])
        length = rng.choice([1, 2, 2, 3, 3, 4, 5, 6, len(text)])
        span = text[max(0, end - length) : end]
        link: Words = []
        if len(span) > 1 and rng.random() < 0.3:
            link = [rng.choice(["and", "with", *self._any_words(1)])]
        place = rng.choice([end, end, len(text)]) if len(span) > 2 else end
        times = rng.choice([1, 1, 1, 2, 4])
        return text[:place] + (link + span) * times + text[place:]

    def _cut_off(self, text: Words) -> Words:
        """Stop where no sentence can, either within the caption or on the way into another phrase."""
        other = self._rng.choice(self._captions).split()
        links = [
            index
            for index in range(1, len(other))
            if other[index] in _CANNOT_END and other[index - 1] not in FUNCTION_WORDS
        ]
        if links:
            link = self._rng.choice(links)
            longer = text + other[link : link + 3]
        else:
            longer = [*text, "and"]
        ends = [index for index, word in enumerate(longer) if word in _CANNOT_END]
        late_ends = [index for index in ends if index >= len(text)]
        end = self._rng.choice(late_ends if self._rng.random() < 0.5 else ends)
        return longer[: end + 1]

    def _shortened(self, text: Words) -> Words:
        count = self._rng.choice([0, 1, 1, 1, 2, 2, 2, 2])
        return self._rng.choice([text, content_words(" ".join(text))])[:count]

    def _shuffled(self, text: Words) -> Words:
        size = self._rng.choice([len(text), min(len(text), self._rng.randint(4, 7))])
        start = self._rng.randint(0, len(text) - size)
        return text[:start] + self._rng.sample(text[start : start + size], size) + text[start + size :]

    def _inserted(self, text: Words) -> Words:
        place = self._rng.choice([len(text), self._rng.randint(0, len(text))])
        return text[:place] + self._any_words(self._rng.randint(2, 5)) + text[place:]

    def _deleted(self, text: Words) -> Words:
        """Lose some of the small words that hold a sentence together. Losing another word often leaves it sound."""
        glue = [index for index, word in enumerate(text) if word in FUNCTION_WORDS]
        glue = self._rng.choice([glue, glue, [index for index in glue if text[index] in DETERMINERS]])
        lost = self._rng.sample(glue, self._rng.randint(2, len(glue))) if len(glue) > 1 else []
        return [word for index, word in enumerate(text) if index not in lost]

    def _junk_word(self, text: Words) -> Words:
        """Put in something that is no word: most often at the start, and there also in place of the article."""
        rng = self._rng
        place = rng.choice([0, rng.randint(0, len(text))])
        replaces_article = place == 0 and bool(DETERMINERS.intersection(text[:1])) and rng.random() < 0.6
        junk = self._junk()
        if junk in self._known:
            return text
        rest = text[1:] if replaces_article else text[place:]
        return [*text[:place], junk, *rest]

    def _junk(self) -> str:
        rng = self._rng
        first, second = rng.choices(self._distinct, k=2)
        forms = [
            "".join(rng.choices(_SYLLABLES, k=rng.randint(2, 4))) + rng.choice(_ENDINGS),
            first[: rng.randint(2, 5)] + second[-rng.randint(3, 5) :],
            "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 8))),
            f"##{first[rng.randint(0, len(first) // 2) :]}",  # a word piece that has lost its word
            rng.choice(_BLIP_JUNK),
        ]
        return rng.choices(forms, [4, 3, 2, 2, 1])[0]
