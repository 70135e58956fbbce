"""A caption's sentences and clauses, each of which can be true or false by itself."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vqar_reward.text.words import normalise

LONGEST_CLAIM = 160  # characters, spaces aside
_SHORTEST_CLAUSE = 4  # words

_TITLES = "".join(rf"(?<!\b{title})" for title in ("mr", "mrs", "ms", "dr", "st", "mt", "jr", "vs", "[a-z]"))
_SENTENCE_END = re.compile(
    rf"""
      (?:{_TITLES}\.|[!?\u2026])[.!?]*["'\u201d\u2019)]*(?=\s|$)
    | (?<=[a-z]{{3}})\.(?=[a-z]+\ [a-z])  # The space after the stop is missing.
    | [\u3002\uff01\uff1f]+
    | (?=\n\s*[-*\u2022]\s)  # the next item of a list
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SUBJECT = r"(?=(?:an?|the|another|one|two|three|four|five|some|several|his|her|their|its?|he|she|they|there)\s)"
_CLAUSE_JOINT = re.compile(
    rf"\s*[;\uff1b]\s*|(?:\s*,\s*(?:and|but|while)|\s+(?:but|while|whereas))\s+{_SUBJECT}|\s*,\s*(?=there\s)",
    re.IGNORECASE,
)
# Where a clause that is still too long is cut, best first.
_CUTS = [re.compile(cut, re.IGNORECASE) for cut in (r"\s*[,\uff0c]\s*", r"\s+and\s+", r"\s+", r"(?=.)")]
_LETTER = re.compile(r"[^\W\d_]")


class Claim(NamedTuple):
    text: str
    start: int
    end: int
    sentence: int  # Clauses of one sentence share this number.


def split_claims(caption: str) -> list[Claim]:
    """In reading order. Joining words such as ", and" belong to no claim, nor does a stretch with no letter."""
    ends = [found.end() for found in _SENTENCE_END.finditer(caption)]
    claims = []
    for sentence, bounds in enumerate(zip([0, *ends], [*ends, len(caption)], strict=True)):
        for start, end in (piece for clause in _clauses(caption, *bounds) for piece in _short(caption, *clause)):
            if _LETTER.search(text := caption[start:end].strip()):
                start = caption.index(text, start)
                claims.append(Claim(text, start, start + len(text), sentence))
    return claims


def claim_texts(caption: str) -> tuple[str, ...]:
    """The distinct claims, normalised."""
    return tuple(dict.fromkeys(normalise(claim.text) for claim in split_claims(caption)))


def keep_claims(caption: str, claims: Sequence[Claim], kept: Sequence[bool]) -> str:
    """`caption` without the claims that are not `kept`. What stays is word for word, and sentences keep their ends."""
    if claims and all(kept):
        return caption
    text, last = "", None
    for at in (at for at, keep in enumerate(kept) if keep):
        claim = claims[at]
        if last is not None:
            opener = next(n for n, other in enumerate(claims) if other.sentence == claim.sentence)
            joint = at if last.sentence == claim.sentence else opener
            text += caption[claims[joint - 1].end : claims[joint].start]
        text, last = text + claim.text, claim
        later = [n for n in range(at + 1, len(claims)) if claims[n].sentence == claim.sentence]
        if later and not any(kept[n] for n in later):
            closing = claims[later[-1]].text
            text += closing[len(closing.rstrip(".!?\u3002")) :]
    return text


def _clauses(caption: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    for joint in _CLAUSE_JOINT.finditer(caption, start, end):
        sides = caption[start : joint.start()], caption[joint.end() : end]
        if all(len(re.findall(r"\w+", side)) >= _SHORTEST_CLAUSE for side in sides):
            yield start, joint.start()
            start = joint.end()
    yield start, end


def _short(caption: str, start: int, end: int) -> list[tuple[int, int]]:
    """Halve a run-on clause, at the best joint in its middle half, until the pieces are short enough."""
    if len("".join(caption[start:end].split())) <= LONGEST_CLAIM:
        return [(start, end)]
    quarter = (end - start) // 4
    cuts = next(found for cut in _CUTS if (found := list(cut.finditer(caption, start + quarter, end - quarter))))
    middle = min(cuts, key=lambda cut: abs(2 * cut.start() - start - end))
    return _short(caption, start, middle.start()) + _short(caption, middle.end(), end)
