"""A caption's claims: the sentences, clauses and tags, each of which can be true or false by itself."""

import re
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from vqar_reward.text.sentences import Span, lines, sentences, without_quotations
from vqar_reward.text.words import DETERMINERS, count_spaced_words, normalise

LONGEST_CLAIM = 160  # characters, spaces aside
_SHORTEST_CLAUSE = 4  # words. A shorter one says too little to be checked by itself.
_LONGEST_TAG = 3  # words. A longer stretch between commas is prose.
_FEWEST_TAGS = 3  # Two short stretches may be an ordinary sentence with a comma.

_SUBJECT = r"(?=(?:an?|the|another|one|two|three|four|five|some|several|his|her|their|its?|he|she|they|there)\s)"
# Each starts where a run of spaces does, or a long run would be searched again from every place in it.
_CLAUSE_JOINT = re.compile(
    rf"(?<!\s)(?:\s*[;\uff1b]\s*|(?:\s*,\s*(?:and|but|while)|\s+(?:but|while|whereas))\s+{_SUBJECT}|\s*,\s*(?=there\s))",
    re.IGNORECASE,
)
_COMMA = re.compile(r"(?<!\s)\s*[,\uff0c\u3001](?!\d)\s*")
# Where a clause that is still too long is cut, best first.
_CUTS = [re.compile(cut, re.IGNORECASE) for cut in (r"(?<!\s)\s*[,\uff0c]\s*", r"(?<!\s)\s+and\s+", r"\s+", r"(?=.)")]
_LETTER = re.compile(r"[^\W\d_]")


class Claim(NamedTuple):
    """The last three number the parts of the caption that it lies in. A run-on clause holds several claims."""

    text: str
    start: int
    end: int
    sentence: int = 0
    clause: int = 0
    line: int = 0


def split_claims(caption: str) -> list[Claim]:
    """In reading order. Joining words, list markers and stretches with no letter belong to no claim."""
    claims = []
    clause_numbers = count()
    parts = ((line, span) for line, bounds in enumerate(lines(caption)) for span in sentences(caption, *bounds))
    for sentence, (line, span) in enumerate(parts):
        for bounds in _tags(caption, *span) or _clauses(caption, *span):
            clause = next(clause_numbers)
            for start, end in _short(caption, *bounds):
                text = caption[start:end].strip()
                if _LETTER.search(text):
                    start = caption.index(text, start)
                    claims.append(Claim(text, start, start + len(text), sentence, clause, line))
    return claims


def is_blank(caption: object) -> bool:
    """Whether it is missing or has no letter, and so no claim."""
    return not (isinstance(caption, str) and _LETTER.search(caption))


def count_claims(caption: str) -> int:
    """Even of a caption that cannot be scored, such as one with half a character."""
    return len(split_claims(caption.encode(errors="replace").decode()))


def claim_texts(caption: str) -> tuple[str, ...]:
    """The distinct claims, normalised."""
    return tuple(dict.fromkeys(normalise(claim.text) for claim in split_claims(caption)))


def _tags(caption: str, start: int, end: int) -> list[Span]:
    """The items of a sentence that is only a list of short ones, or nothing. "A tall, thin, old man" is no list."""
    commas = list(_COMMA.finditer(without_quotations(caption[start:end])))
    starts = [start, *(start + comma.end() for comma in commas)]
    ends = [*(start + comma.start() for comma in commas), end]
    tags = [text for left, right in zip(starts, ends, strict=True) if (text := caption[left:right].lower().strip())]
    is_list = len(tags) >= _FEWEST_TAGS and all(count_spaced_words(tag) <= _LONGEST_TAG for tag in tags)
    if not is_list:
        return []
    first_words = [tag.split()[0] for tag in tags]
    is_one_phrase = first_words[0] in DETERMINERS and first_words[1] not in DETERMINERS
    if is_one_phrase or first_words[-1] in ("and", "or"):
        return []
    return list(zip(starts, ends, strict=True))


def _clauses(caption: str, start: int, end: int) -> Iterator[Span]:
    text = without_quotations(caption[start:end])
    left = 0
    for joint in _CLAUSE_JOINT.finditer(text):
        sides = text[left : joint.start()], text[joint.end() :]
        if all(len(re.findall(r"\w+", side)) >= _SHORTEST_CLAUSE for side in sides):
            yield start + left, start + joint.start()
            left = joint.end()
    yield start + left, end


def _short(caption: str, start: int, end: int) -> list[Span]:
    """Halve a run-on clause, at the best joint in its middle half, until the pieces are short enough."""
    if len("".join(caption[start:end].split())) <= LONGEST_CLAIM:
        return [(start, end)]
    quarter = (end - start) // 4
    for pattern in _CUTS:  # The last one matches anywhere.
        if cuts := list(pattern.finditer(caption, start + quarter, end - quarter)):
            break
    middle = min(cuts, key=lambda cut: abs(2 * cut.start() - start - end))
    return _short(caption, start, middle.start()) + _short(caption, middle.end(), end)
