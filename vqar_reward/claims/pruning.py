"""A caption without some of its claims, such that what is left still reads."""

import re
from collections.abc import Sequence
from itertools import groupby, takewhile

from vqar_reward.claims.splitting import Claim
from vqar_reward.text.sentences import is_heading

_REFERS_BACK = re.compile(r"\W*(?:its?|he|she|they|his|her|their|both|each)\b(?!\s+(?:of|side)\b)", re.IGNORECASE)
_WEATHER = r"sunny|cloudy|overcast|foggy|windy|rain\w*|snow\w*|day\w*|night\w*|morning|evening|dusk|dawn|winter|summer"
_IMPERSONAL = re.compile(
    rf"\W*it(?:'s| is| appears to be| seems to be) (?:an? )?(?:\w+ )?(?:{_WEATHER})\b", re.IGNORECASE
)


def keep_claims(caption: str, claims: Sequence[Claim], kept: Sequence[bool]) -> str:
    """`caption` without the claims that are not `kept`. What stays is word for word, and sentences keep their ends.

    A clause goes whole. So does one whose pronoun has lost its subject, and a heading with nothing left under it.
    """
    if all(kept):
        return caption
    clauses, stays = _clauses(caption, claims, kept)
    stays = _without_lost_pronouns(clauses, stays)
    stays = _without_empty_headings(caption, clauses, stays)
    text = ""
    previous = None
    for index, clause in enumerate(clauses):
        if not stays[index]:
            continue
        text += _joint(caption, clauses, previous, index) + clause.text
        previous = clause
        # If the rest of its sentence goes, this clause takes over the stop.
        rest = [later for later in range(index + 1, len(clauses)) if clauses[later].sentence == clause.sentence]
        if rest and not any(stays[later] for later in rest):
            closing = clauses[rest[-1]].text
            text += closing[len(closing.rstrip(".!?\u3002\u0964")) :]
    if stays[-1]:
        text += caption[clauses[-1].end :].rstrip()
    return text


def refers_back(text: str) -> bool:
    """Whether it starts with a pronoun."""
    return bool(_REFERS_BACK.match(text))


def _clauses(caption: str, claims: Sequence[Claim], kept: Sequence[bool]) -> tuple[list[Claim], list[bool]]:
    """Each clause as one claim, and whether all of it is kept."""
    clauses = []
    stays = []
    for _, group in groupby(zip(claims, kept, strict=True), lambda pair: pair[0].clause):
        pieces, flags = zip(*group, strict=True)
        start, end = pieces[0].start, pieces[-1].end
        clauses.append(pieces[0]._replace(text=caption[start:end], end=end))
        stays.append(all(flags))
    return clauses, stays


def _without_lost_pronouns(clauses: list[Claim], stays: list[bool]) -> list[bool]:
    """A pronoun is taken to mean something in the last clause that did not start with one."""
    subject_stays = True
    result = []
    for clause, keep in zip(clauses, stays, strict=True):
        if not refers_back(clause.text):
            subject_stays = keep
        result.append(keep and (subject_stays or bool(_IMPERSONAL.match(clause.text))))
    return result


def _without_empty_headings(caption: str, clauses: list[Claim], stays: list[bool]) -> list[bool]:
    headings = [is_heading(clause.text) or _line_before(caption, clause).startswith("#") for clause in clauses]
    result = list(stays)
    for index in reversed(range(len(clauses) - 1)):
        if headings[index]:
            following = range(index + 1, len(clauses))
            # One that is followed by further headings is over all of them.
            under = list(takewhile(lambda later: not headings[later], following)) or following
            result[index] &= any(result[later] for later in under)
    return result


def _joint(caption: str, clauses: list[Claim], previous: Claim | None, index: int) -> str:
    """What stood before the largest part that this clause now opens: its line, its sentence or only itself."""
    clause = clauses[index]
    if previous is None or previous.line != clause.line:
        part = "line"
    elif previous.sentence != clause.sentence:
        part = "sentence"
    else:
        part = "clause"
    opener = next(place for place, other in enumerate(clauses) if getattr(other, part) == getattr(clause, part))
    if previous is None:
        return _line_before(caption, clauses[opener]).lstrip()
    return caption[clauses[opener - 1].end : clauses[opener].start]


def _line_before(caption: str, clause: Claim) -> str:
    return caption[caption.rfind("\n", 0, clause.start) + 1 : clause.start]
