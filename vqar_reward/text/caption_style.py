"""What kind of text a caption is. The form critic knows one kind: English prose about everyday photos.

A style is `ENGLISH` for that, `TAGS`, `FIGURES`, or the code of another language.
"""

import re
from collections import Counter
from collections.abc import Iterable

from vqar_reward.text.language import ENGLISH, language_of
from vqar_reward.text.words import DETERMINERS, FUNCTION_WORDS, normalise, words

TAGS = "tags"
FIGURES = "figures"  # charts, diagrams and screenshots, whose captions are full of names and numbers

_BETWEEN_TAGS = re.compile(r"[,;|#]")
_FEWEST_TAGS = 3
_LONGEST_TAG = 4  # words
_MOST_PHRASES = 1 / 3  # the share of tags that may hold a small word, as "looking at viewer" does
_OF_A_FIGURE = re.compile(
    r"""\b(?:(?:flow)?chart|graph|diagram|histogram|heat\ ?map|infographic|schematic|spreadsheet
    |(?:scatter|box|line|bar|violin)[\ -]?plot|plot\ (?:show|compar)\w+|table\ (?:compar|list|summari)\w+
    |[xy][\ -]axis|screen[\ -]?(?:shot|capture)|web\ ?(?:page|site)|user\ interface|dialog|login|toolbar)s?\b
    |^(?:figure|fig\.|table)\ \d|\d\ ?%""",
    re.VERBOSE,
)


def style_of(caption: str, expected: str = ENGLISH) -> str:
    """`expected` is a style too, whose language gets the benefit of the doubt."""
    language = language_of(caption, language_in(expected))
    if language != ENGLISH:
        return language
    text = normalise(caption)
    if _is_tag_list(text):
        return TAGS
    return FIGURES if _OF_A_FIGURE.search(text) else ENGLISH


def main_style(captions: Iterable[str]) -> str:
    """English prose, unless most captions have other styles, and then the commonest of those."""
    counts = Counter(map(style_of, captions))
    prose = counts.pop(ENGLISH, 0)
    return ENGLISH if prose >= counts.total() else counts.most_common(1)[0][0]


def language_in(style: str) -> str:
    return ENGLISH if style in (TAGS, FIGURES) else style


def _is_tag_list(text: str) -> bool:
    """A sentence with keywords stuffed onto it is none, nor is a list that names a tag twice."""
    tags = [tuple(words(part)) for part in _BETWEEN_TAGS.split(text) if words(part)]
    if len(tags) < _FEWEST_TAGS or len(set(tags)) < len(tags):
        return False
    if any(len(tag) > _LONGEST_TAG or tag[0] in DETERMINERS for tag in tags):
        return False
    phrases = sum(not FUNCTION_WORDS.isdisjoint(tag) for tag in tags)
    return phrases <= _MOST_PHRASES * len(tags)
