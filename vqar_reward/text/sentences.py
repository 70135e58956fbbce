"""The one sentence splitter: `sentencex`, shown a caption line by line and without regard to case."""

import re
from collections.abc import Iterator
from itertools import pairwise

import sentencex

from vqar_reward.text.words import FUNCTION_WORDS, words

Span = tuple[int, int]

# What opens a line in Markdown and says nothing: an indent, and the mark of a list's item, a heading or a quotation.
_MARKER = re.compile(r"[ \t]*(?:(?:[-*+\u2022>]|#{1,6}|\d{1,2}[.)])(?:[ \t]+|$))*")
_QUOTATION = re.compile(r'(?<!\d)"[^"]*"|\u201c[^\u201c\u201d]*\u201d')  # 5" is inches, and opens none.
_WRAPPED = 60  # characters, from which a line that stops in mid-sentence was probably wrapped
_OPENERS = "an?|the|another|one|two|three|four|some|several|his|her|their|its?|he|she|they|there|this|these"
_LIKELY_START = re.compile(
    rf"""(?<=[.!?"'\u201d\u2019)*]\s)(?=(?:{_OPENERS})\b)[a-z] | (?<=[a-z]{{3}}\.)[a-z](?=[a-z]*\ [a-z])""", re.VERBOSE
)
_FURTHER_ABBREVIATIONS = re.compile(r"\b(?:approx|ca|avg|max|min|incl|esp|dia|diam|lbs?|oz|yrs?|sq)\.(?!\s[A-Z])")
_STOPS = ".!?\u2026\u3002\uff01\uff1f\u0964\u061f"


def lines(caption: str) -> Iterator[Span]:
    """Each line's text, without its Markdown marker. Lines that were only wrapped are one."""
    span: Span | None = None
    for line in re.finditer(r"[^\r\n]+", caption):
        marker = _MARKER.match(line[0])
        assert marker is not None
        start = line.start() + marker.end()
        end = line.start() + len(line[0].rstrip())
        if start >= end:
            continue
        if span and not marker[0].strip() and _goes_on(caption[slice(*span)], caption[span[1] : start + 1]):
            start = span[0]
        elif span:
            yield span
        span = start, end
    if span:
        yield span


def sentences(caption: str, start: int, end: int) -> Iterator[Span]:
    """Those of one of the caption's `lines`, without the space between them."""
    boundaries = sentencex.get_sentence_boundaries("en", _as_shown(caption[start:end]))
    starts = [start + boundary["start_index"] for boundary in boundaries]
    cuts = sorted({start, end, *starts})
    for left, right in pairwise(cuts):
        if text := caption[left:right].strip():
            left = caption.index(text, left)
            yield left, left + len(text)


def all_sentences(caption: str) -> list[Span]:
    return [sentence for line in lines(caption) for sentence in sentences(caption, *line)]


def ends_with_a_stop(text: str) -> bool:
    return text.rstrip(" \t\r\n\"'\u201d\u2019)*_").endswith(tuple(_STOPS))


def whole_sentences(cut_text: str) -> str:
    """A text that a limit cut, without its unfinished last sentence."""
    spans = all_sentences(cut_text)
    if spans and not ends_with_a_stop(cut_text[slice(*spans[-1])]):
        spans.pop()
    while spans and is_heading(cut_text[slice(*spans[-1])]):
        spans.pop()
    return cut_text[: spans[-1][1]] if spans else ""


def is_heading(text: str) -> bool:
    """It only announces what follows."""
    return text.rstrip("*_ ").endswith(":") or bool(re.fullmatch(r"\*\*[^*.]+\*\*", text))


def without_quotations(text: str) -> str:
    """Of the same length, with each quotation's words blotted out."""
    return _QUOTATION.sub(lambda quoted: "x" * len(quoted[0]), text)


def outside_quotations(text: str) -> str:
    """What is left without its quotations. A text that is quoted whole quotes nothing."""
    return text if _QUOTATION.fullmatch(text) else _QUOTATION.sub(" ", text)


def _goes_on(line: str, gap_and_letter: str) -> bool:
    """Whether `line` was only wrapped. `gap_and_letter` runs from its end to the first letter of the next one."""
    if gap_and_letter.count("\n") > 1 or ends_with_a_stop(line) or is_heading(line[-200:]):
        return False
    last_word = set(words(line[-20:])[-1:])
    if line.endswith(",") or last_word & {"a", "an", "the", "and", "of"}:
        return True
    return gap_and_letter[-1].islower() and (bool(last_word & FUNCTION_WORDS) or len(line) >= _WRAPPED)


def _as_shown(line: str) -> str:
    """Of the same length. A score must not depend on case, so capitals are put where a sentence is likely to start."""
    text = re.sub(r"[A-Z]+", lambda capitals: capitals[0].lower(), line)
    text = re.sub(r"\s", " ", text)
    if _QUOTATION.fullmatch(text):  # A caption that is quoted whole still has sentences.
        text = f"x{text[1:-1]} "
    # A quotation mark that is left when the quotations are blotted out has no partner, and is hidden.
    text = "".join(" " if plain == '"' else char for char, plain in zip(text, without_quotations(text), strict=True))
    text = _LIKELY_START.sub(lambda letter: letter[0].upper(), text)
    return _FURTHER_ABBREVIATIONS.sub(lambda short: f"{short[0][:-1]} ", text)
