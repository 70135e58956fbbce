"""A caption as a file has it, split into what a reward judges and what an output carries."""

import html
import re
from typing import NamedTuple

from vqar_reward.text.chat_output import answer, without_hidden_text

_BLOCKS = "p|div|li|ul|ol|h[1-6]|figcaption|blockquote"
_INLINE = "a|b|i|u|em|strong|span|small|sub|sup|cite|code"
_CLOSING_TAG = re.compile(rf"</({_BLOCKS}|{_INLINE})>", re.IGNORECASE)
_LINE_BREAK = re.compile(rf"(?:<br ?/?>|</(?:{_BLOCKS})>)\s*", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w+;")  # `html.unescape` alone would also change "fish&notes".


class Caption(NamedTuple):
    judged: str
    written: str  # It has the same words, and keeps its markup and its trigger word.
    trigger_word: str | None = None  # if it has one


def read_caption(text: str, trigger_word: str | None = None) -> Caption:
    written = without_hidden_text(text)
    plain = _without_html(answer(written))
    judged = _without_word(plain, trigger_word) if trigger_word else plain
    return Caption(judged, written, trigger_word if judged != plain else None)


def _without_html(text: str) -> str:
    """A tag that is never closed is something that the caption speaks of."""
    plain = _LINE_BREAK.sub("\n", text)
    for name in set(_CLOSING_TAG.findall(text)):
        plain = re.sub(rf"</?{name}(?:\s+[\w-]+=[^<>]*)?>", "", plain)
    plain = _ENTITY.sub(lambda entity: html.unescape(entity[0]), plain)
    return text if plain == text else plain.strip()


def _without_word(text: str, word: str) -> str:
    """Its comma goes too, and so does its full stop where it stands alone at the start."""
    name = rf"(?<!\w){re.escape(word)}(?:['\u2019]s)?(?!\w)"
    rest, count = re.subn(rf"\A\s*{name}[.,:]? *|,? ?{name}(?=[.!?]|\s*\Z)|{name},? *", "", text, flags=re.IGNORECASE)
    return rest.strip() if count else text
