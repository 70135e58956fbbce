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
    stays = _without_empty_headings(caption, clauses, _without_lost_pronouns(clauses, stays))
    text = ""
    last = None
    for at, clause in enumerate(clauses):
        if stays[at]:
            text = text + _joint(caption, clauses, last, at) + clause.text
            last = clause
            later = [n for n in range(at + 1, len(clauses)) if clauses[n].sentence == clause.sentence]
            if later and not any(stays[n] for n in later):
                closing = clauses[later[-1]].text
                text += closing[len(closing.rstrip(".!?\u3002\u0964")) :]
    return text + caption[clauses[-1].end :].rstrip() if stays[-1] else text


def refers_back(text: str) -> bool:
    """Whether it starts with a pronoun."""
    return bool(_REFERS_BACK.match(text))


def _clauses(caption: str, claims: Sequence[Claim], kept: Sequence[bool]) -> tuple[list[Claim], list[bool]]:
    """Each clause as one claim, and whether all of it is kept."""
    clauses = []
    stays = []
    for _, group in groupby(zip(claims, kept, strict=True), lambda pair: pair[0].clause):
        pieces, flags = zip(*group, strict=True)
        clauses.append(pieces[0]._replace(text=caption[pieces[0].start : pieces[-1].end], end=pieces[-1].end))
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
    for at in reversed(range(len(clauses) - 1)):
        if headings[at]:
            # One that is followed by further headings is over all of them.
            under = list(takewhile(lambda n: not headings[n], range(at + 1, len(clauses)))) or range(
                at + 1, len(clauses)
            )
            result[at] &= any(result[n] for n in under)
    return result


def _joint(caption: str, clauses: list[Claim], last: Claim | None, at: int) -> str:
    """What stood before the largest part that this clause now opens: its line, its sentence or only itself."""
    clause = clauses[at]
    part = (
        "line"
        if last is None or last.line != clause.line
        else "sentence"
        if last.sentence != clause.sentence
        else "clause"
    )
    opener = next(n for n, other in enumerate(clauses) if getattr(other, part) == getattr(clause, part))
    if last is None:
        return _line_before(caption, clauses[opener]).lstrip()
    return caption[clauses[opener - 1].end : clauses[opener].start]


def _line_before(caption: str, clause: Claim) -> str:
    return caption[caption.rfind("\n", 0, clause.start) + 1 : clause.start]
