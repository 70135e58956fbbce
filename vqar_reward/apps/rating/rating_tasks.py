"""The three questions: what each shows of a pair, and what it makes of the form that comes back."""

from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any, NamedTuple

from vqar_reward.apps.rating.marks import as_vote, markable_words, marks_in
from vqar_reward.data.labelled_claims import is_marked
from vqar_reward.data.splits import position
from vqar_reward.data.store import Task, Ticket
from vqar_reward.text.words import plain_style


class Question(NamedTuple):
    text: str
    instructions: str
    buttons: dict[str, tuple[str, str]]  # by value: the label and the key
    shown: Callable[[Ticket], Any]  # for its part of the page
    vote: Callable[[Ticket, str, Collection[int]], str | None]  # of a button and the marked words; None if they clash


def _pieces(ticket: Ticket) -> list[tuple[str, bool]]:
    """The caption as it was written, cut so that every second piece is a word; and which an undone answer marked."""
    caption = ticket.pair.caption
    cuts = [0, *(edge for word in markable_words(caption) for edge in word), len(caption)]
    marks = marks_in(ticket.taken_back) if ticket.taken_back and ticket.taken_back != "skip" else []
    return [(caption[start:end], is_marked((start, end), marks)) for start, end in pairwise(cuts)]


def _marks(ticket: Ticket, button: str, marked: Collection[int]) -> str | None:
    words = markable_words(ticket.pair.caption)
    marks = [word for index, word in enumerate(words) if index in marked]
    says_false = button == "false"
    return as_vote(marks) if bool(marks) == says_false else None


def _sides(ticket: Ticket) -> dict[str, str]:
    """Drawn for each rater and pair, and the same after a reload or an undo."""
    pair = ticket.pair
    is_swapped = position(f"{ticket.rater} {pair.image.name} {pair.caption} {pair.rival}") < 0.5
    return {"a": "rival", "b": "caption"} if is_swapped else {"a": "caption", "b": "rival"}


def _captions_by_side(ticket: Ticket) -> dict[str, str]:
    return {side: plain_style(getattr(ticket.pair, field)) for side, field in _sides(ticket).items()}


QUESTIONS: dict[Task, Question] = {
    "votes": Question(
        "Is this a good caption for the image?",
        "You will see one photo and one caption at a time. Say whether it is a good caption.",
        {"yes": ("YES", "y"), "no": ("NO", "n")},
        shown=lambda ticket: plain_style(ticket.pair.caption),
        vote=lambda _, button, __: button,
    ),
    "claims": Question(
        "Tap the words that are false.",
        "You will see one photo and one caption at a time. Mark the fewest words that make each statement false, such "
        "as a wrong colour or a thing that is not there. A near-synonym, an opinion or a sensible guess is not false. "
        "On a keyboard, the arrows move between words and the space bar or Enter marks one.",
        {"false": ("THESE ARE FALSE", "f"), "true": ("ALL TRUE", "t")},
        shown=_pieces,
        vote=_marks,
    ),
    "pairs": Question(
        "Which caption is better for the image?",
        "You will see one photo and two captions at a time. Choose the better caption, or a tie if neither is better.",
        {"a": ("A", "a"), "b": ("B", "b"), "tie": ("TIE", "t")},
        shown=_captions_by_side,
        vote=lambda ticket, button, _: _sides(ticket).get(button, button),
    ),
}
