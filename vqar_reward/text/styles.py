"""Synthetic examples for the form critic: other ways of writing a sound caption, none of which is a fault."""

import random
import re
from collections.abc import Callable, Collection, Sequence

from vqar_reward.text.words import DETERMINERS, FUNCTION_WORDS, content_words

_OPENINGS = (
    "there is|there are|this is|here is|we can see|you can see|it is|it shows|it looks like|they are|i see|"
    "a photo of|a picture of|an image of|a photograph of|a close-up of|a view of|a black and white photo of|"
    "this is a picture of|this is an image of|in this image,|in the photo,|in this picture we can see|"
    "in the foreground,|in the background,|in the background there is|nearby,|on the left,|to the right is"
).split("|") + [
    f"{article} {noun} {verb}"
    for article in ("the", "this")
    for noun in ("image", "photo", "picture", "scene")
    for verb in ("shows", "depicts", "features", "is of", "contains", "includes")
]
_PLAIN_OPENING = ("a", "an", "two", "three", "several", "some", "many", "people")
_ENDINGS = "there|here|up there|over there|down there|out there|nearby|as well|too|today|again|outside".split("|")
_TITLE_ENDINGS = (
    " at sunset| at night| at dawn| in winter| in spring| on sunday| in paris| in new york| near london|"
    ", tokyo|, 2019|, summer 2008|, close-up|, side view| from above| at work| at play"
).split("|")
_DENIALS = (
    "there is no {}|there are no {}|no {}|no {} is visible|no {} can be seen|no {} in sight|there isn't any {}|"
    "it has no {}|the photo does not show any {}|nobody is near the {}|the {} is not moving|the {} is not visible"
).split("|")
_NEGATED = {"is": ("is not", "isn't"), "are": ("are not", "aren't"), "with a": ("without a", "with no")}
_TITLES_OMIT = frozenset("a an the is are".split())
_LONGEST_TITLE = 7  # words


class Stylist:
    """`captions` must be normalised."""

    def __init__(self, captions: Sequence[str], nouns: Collection[str], rng: random.Random) -> None:
        self._captions = captions
        self._nouns = frozenset(nouns)
        self._rng = rng
        self._distinct = sorted({word for caption in captions for word in content_words(caption)}) or ["thing"]

    def restyle(self, caption: str) -> str:
        """The caption, perhaps cut to a title, negated, given an opening or more sentences, or with a rare word."""
        rng = self._rng
        (added_sentences,) = rng.choices([0, 1, 2, 4], [32, 6, 2, 1])
        sentences = [caption, *rng.choices(self._captions, k=added_sentences)]
        if len(sentences) > 1 and rng.random() < 0.5:  # A later sentence often returns to the first one's subject.
            subject = caption.split()[1 : rng.randint(2, 3)]
            if subject and subject[-1] not in FUNCTION_WORDS and " is " in sentences[1]:
                sentences[1] = " ".join(["the", *subject, "is", sentences[1].partition(" is ")[2]])
        kinds: list[Callable[[str], str]] = [str, self._opened, self._terse, self._negated, self._ended]
        styles = rng.choices(kinds, [62, 16, 12, 7, 3], k=5)  # There are five sentences at most. `str` changes nothing.
        text = ". ".join(style(sentence) for style, sentence in zip(styles, sentences, strict=False)).split()
        heads = [index for index in range(1, len(text)) if text[index - 1] in DETERMINERS and text[index].isalpha()]
        if heads and rng.random() < 0.15:
            text[rng.choice(heads)] = rng.choice(self._distinct)
        return " ".join(text)

    def terse_forms(self, caption: str) -> list[str]:
        """The caption's short beginnings that end on a noun, as they are and as a title would put them."""
        text = caption.split()
        ends = [index + 1 for index, word in enumerate(text) if word in self._nouns]
        beginnings = []
        titles = []
        for end in ends:
            if end == len(text) or text[end] in FUNCTION_WORDS or end + 1 not in ends:  # not within a compound
                beginnings.append(text[:end])
                titles.append([word for word in text[:end] if word not in _TITLES_OMIT])
        return [" ".join(form) for form in beginnings + titles if len(form) <= _LONGEST_TITLE]

    def _opened(self, caption: str) -> str:
        return f"{self._rng.choice(_OPENINGS)} {caption}" if caption.split()[0] in _PLAIN_OPENING else caption

    def _terse(self, caption: str) -> str:
        rng = self._rng
        form = rng.choice(self.terse_forms(caption) or [caption])
        return rng.choice([form, form, form, form + rng.choice(_TITLE_ENDINGS), f"{rng.choice(_OPENINGS)} {form}"])

    def _negated(self, caption: str) -> str:
        rng = self._rng
        negated = re.sub(r"\b(is|are|with a)\b", lambda match: rng.choice(_NEGATED[match[0]]), caption, count=1)
        other_caption = rng.choice(self._captions)
        noun = rng.choice([word for word in other_caption.split() if word in self._nouns] or ["people"])
        absent = f"{caption}{rng.choice([' with', ', with', ' and', ', but'])} no {noun}"
        return rng.choice([negated, negated, absent, rng.choice(_DENIALS).format(noun)])

    def _ended(self, caption: str) -> str:
        return f"{caption} {self._rng.choice(_ENDINGS)}"
