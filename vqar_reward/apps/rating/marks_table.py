"""Raters' marks as the rows of a table: those in the file that `rate` wrote, or in the `votes.csv` made of it."""

import logging
import re
from collections.abc import Iterator

import pandas as pd

from vqar_reward.apps.rating.marks import markable_words, marks_in
from vqar_reward.data.cells import as_text, cell_at
from vqar_reward.data.ratings import MARKS, answers_in, photo_and_caption, rater_of
from vqar_reward.data.sources import Source
from vqar_reward.errors import InputError

logger = logging.getLogger(__name__)


def read_marks(source: Source) -> pd.DataFrame:
    """Each rater's last answer for each caption."""
    answers = pd.DataFrame(_answers(source), columns=["image", "caption", "source", "rater", "vote"])
    repeated = (answers.rater != "") & answers.duplicated(["image", "caption", "rater"], keep="last")
    if repeated.any():
        logger.warning("%s: left out %d rows whose rater answered for the same caption again.", source, repeated.sum())
    return answers[~repeated]


def _answers(source: Source) -> Iterator[tuple[str, str, str, str, str]]:
    for record in answers_in(source):
        try:
            image, _ = photo_and_caption(record)
            caption = cell_at(record.cells, source.caption_column or "caption")  # Marks count the text as it was shown.
            if not isinstance(caption, str):
                raise InputError("it has no `caption`. Name that column with --caption-column.")
            vote = _checked_vote(as_text(cell_at(record.cells, "vote")), caption)
            rater = rater_of(record, source)
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        yield image, caption, as_text(cell_at(record.cells, "source")), rater, vote


def _checked_vote(vote: str, caption: str) -> str:
    if vote.lower() == "skip":
        return "skip"
    if not MARKS.fullmatch(vote):
        raise InputError(f"the vote is {vote!r}. Use skip, or the false words' places, such as [[2, 5]] or [].")
    inside_words = {place for start, end in markable_words(caption) for place in range(start + 1, end)}
    for start, end in marks_in(vote):
        cuts_a_word = start in inside_words or end in inside_words
        if end > len(caption) or cuts_a_word or not re.fullmatch(r"\S+", caption[start:end]):
            raise InputError(
                f"the mark [{start}, {end}] is not on one word. Restore the caption as raters saw it, or pass the "
                ".sqlite file."
            )
    return vote
