"""What the raters of one row answered: votes, grades, or counts of yes and no."""

import math
import re
from typing import NamedTuple

from vqar_reward.data.cells import as_text, cell_at, cells_by_item, has_cell, paths_in
from vqar_reward.data.sources import Source
from vqar_reward.data.tables import Row, find_column
from vqar_reward.errors import InputError


class Answer(NamedTuple):
    yes: float
    no: float
    skips: float = 0
    is_share: bool = False  # `yes` and `no` are then the two parts of one vote
    rater: str = ""


_YES = Answer(1.0, 0.0)
_NO = Answer(0.0, 1.0)
_SKIP = Answer(0.0, 0.0, 1)
_VOTES = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), _YES),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), _NO),
    "skip": _SKIP,
}
_WORDS = {vote for vote in _VOTES if vote.isalpha()}  # In a column of the user's naming, a digit is a grade.
# How pandas, R, databases and people mark a missing value, and a spreadsheet's errors such as #DIV/0!.
_MISSING = re.compile(
    r"-?nan|n[/.]?a\.?|<na>|null|none|\\N|[-\u2013\u2014.?]+|#[a-z][a-z/0]*[!?]|#n/?[av]", re.IGNORECASE
)
_NAME_THE_WORDS = "name the words for yes and no, as in --yes-word good --no-word bad"
_ITEM_NUMBER = re.compile(r"\.-?\d+(?=\.|$)")


def row_answers(row: Row, source: Source) -> list[Answer | None]:
    """One for each rater whom the row lists, or else one. None stands for a blank."""
    answers = _answers(row, source)
    if not any(answers):
        return answers or [None]
    raters = _raters(row, source, len(answers))
    return [answer and answer._replace(rater=rater) for answer, rater in zip(answers, raters, strict=True)]


def rater_column(row: Row, source: Source) -> str:
    if source.rater_column and not has_cell(row, source.rater_column):
        raise InputError(
            f"it has no '{source.rater_column}' column; its columns are {paths_in(row)}. Check --rater-column."
        )
    return source.rater_column or "rater"


def _answers(row: Row, source: Source) -> list[Answer | None]:
    if source.rating_column:
        _notice_unread_items(row, source.rating_column, source)
    if words := _named_words(source):
        return _named_votes(row, words, source)
    if column := source.rating_column:
        return [_vote(cell) if cell.lower() in _WORDS else _grade(cell, column, source) for cell in _cells(row, column)]
    vote_column = find_column(row, "vote")
    yes_column, no_column = find_column(row, "yes"), find_column(row, "no")
    rating_column = find_column(row, "rating")
    if source.rating_scale and (vote_column or (yes_column and no_column)):
        columns = [vote_column] if vote_column else [yes_column, no_column]
        source.notify(f"--rating-scale has no effect on the votes in {columns}. Name the grades with --rating-column.")
    if vote_column:
        return [_vote(cell) for cell in _cells(row, vote_column)]
    if yes_column and no_column:
        return [_counts(row, yes_column, no_column)]
    if rating_column:
        return [_grade(cell, rating_column, source) for cell in _cells(row, rating_column)]
    raise InputError(
        "it has no rating. Add a `vote` column, `yes` and `no` counts or a `rating`, or name one of "
        f"{paths_in(row)} with --rating-column."
    )


def _named_words(source: Source) -> dict[str, Answer]:
    """They replace the usual ones, since "yes" may answer "Is it wrong?"."""
    named = ((source.yes_words, _YES), (source.no_words, _NO), (source.skip_words, _SKIP))
    pairs: set[tuple[str, Answer]] = set()
    for words, answer in named:
        if words:
            pairs.update((_spelling(word), answer) for word in words)
    if pairs and not (source.yes_words and source.no_words):
        raise InputError("words are named for only some votes. Pass both --yes-word and --no-word.")
    if len(dict(pairs)) < len(pairs):
        raise InputError("one word is named for two votes. Check --yes-word, --no-word and --skip-word.")
    return dict(pairs)


def _named_votes(row: Row, words: dict[str, Answer], source: Source) -> list[Answer | None]:
    if source.rating_scale:
        source.notify("--rating-scale has no effect on votes that --yes-word and --no-word name.")
    if not (column := source.rating_column or find_column(row, "vote", "rating")):
        raise InputError(f"it has no `vote` column. Name one of {paths_in(row)} with --rating-column.")
    cells = _cells(row, column)
    if unknown := [cell for cell in cells if _spelling(cell) not in words and not _is_blank(cell)]:
        raise InputError(f"the vote is {unknown[0]!r}. Name it too, with --yes-word, --no-word or --skip-word.")
    return [words.get(_spelling(cell)) for cell in cells]


def _spelling(word: str) -> str:
    return word.strip().casefold().removesuffix(".0")  # pandas turns codes into floats once one is missing.


def _raters(row: Row, source: Source, answers: int) -> list[str]:
    column = rater_column(row, source)
    raters = _cells(row, column)
    if not any(raters):
        return [""] * answers
    if len(raters) != answers:
        raise InputError(
            f"it has {answers} ratings, and `{column}` names {len(raters)} raters. "
            "Pass a --rating-column and a --rater-column that go through the same list."
        )
    return raters


def _cells(row: Row, column: str) -> list[str]:
    """One for each rater. More would be answers to several questions, which must not be pooled."""
    by_rater = cells_by_item(row, column)
    if several := next((cells for cells in by_rater if len(cells) > 1), None):
        raise InputError(
            f"`{column}` is {several[:5]} within one answer. Pick one by its number, as in annotations.result.0.value."
        )
    return [as_text(cells[0]) if cells else "" for cells in by_rater]


def _notice_unread_items(row: Row, column: str, source: Source) -> None:
    """Messages show a path by its first items, and a user who copies one would hear only the first rater."""
    whole = _ITEM_NUMBER.sub("", column, count=1)
    if whole != column and len(cells_by_item(row, whole)) > len(cells_by_item(row, column)):
        source.notify(f"--rating-column {column} reads one item of a list. If each is a rater's, pass {whole}.")


def _vote(cell: str) -> Answer | None:
    if _is_blank(cell):
        return None
    if cell.lower() not in _VOTES:
        raise InputError(f"the vote is {cell!r}. Use yes/no/skip, 1/0 or true/false, or {_NAME_THE_WORDS}.")
    return _VOTES[cell.lower()]


def _grade(cell: str, column: str, source: Source) -> Answer | None:
    if _is_blank(cell):
        return None
    worst, best = source.rating_scale or (0, 1)
    grade = _number(cell.replace(",", "."))
    if math.isnan(grade):
        raise InputError(f"`{column}` is {cell!r}, which is no number. If it is a vote, {_NAME_THE_WORDS}.")
    share = (grade - worst) / (best - worst or math.nan)
    if not 0 <= share <= 1:
        raise InputError(
            f"`{column}` is {cell!r}. It must be a number from {worst:g} to {best:g}; "
            "for other grades, pass the worst and the best, as in --rating-scale 1 5."
        )
    return Answer(share, 1 - share, is_share=True)


def _counts(row: Row, yes_column: str, no_column: str) -> Answer | None:
    skip_column = find_column(row, "skip", "skips", "skipped") or "skip"
    yes, no, skips = (as_text(cell_at(row, column)) for column in (yes_column, no_column, skip_column))
    if _is_blank(yes) and _is_blank(no):
        return None
    return Answer(count(yes, "yes"), count(no, "no"), 0 if _is_blank(skips) else count(skips, "skip"))


def count(cell: str, column: str) -> float:
    if not (_number(cell) >= 0 and _number(cell).is_integer()):
        raise InputError(f"`{column}` is {cell!r}. It must be a whole number, 0 or more.")
    return _number(cell)


def _is_blank(cell: str) -> bool:
    """Also where it only says that there is no answer."""
    return not cell or bool(_MISSING.fullmatch(cell))


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
