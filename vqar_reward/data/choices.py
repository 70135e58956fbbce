"""People's choices between two captions of one photo."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from vqar_reward.data.cells import as_text, cell_at
from vqar_reward.data.ratings import MAX_SKIPS, answers_in, photo_and_caption, rater_of, task_of, without_repeats
from vqar_reward.data.sources import Source, SourceLike
from vqar_reward.data.splits import position, split_of
from vqar_reward.errors import InputError
from vqar_reward.text.words import checked, normalise

CHOICES = ("caption", "rival", "tie", "skip")
DUEL = ["image", "caption", "rival"]
_SWAPPED = {"caption": "rival", "rival": "caption"}


def load_choices(source: SourceLike, images: str | Path | None = None) -> pd.DataFrame:
    """Read the votes of `rate --task pairs`, or a table of `image`, `caption`, `rival` and `vote`.

    Returns a row for every two captions, with the `share` of `votes` for `caption`, in which a tie counts half, and
    the photo's `split`.
    """
    return pool_choices(read_choices(source, images), source)


def read_choices(source: SourceLike, images: str | Path | None = None) -> pd.DataFrame:
    """A row for each answer. It has a 1 under `yes` if `caption` won, and otherwise under `no`, `ties` or `skips`."""
    source = Source.of(source, images)
    if task_of(source) != "pairs":
        raise InputError(
            f"{source} holds no choices. Pass the votes of `rate --task pairs`, or a table with `rival` and `vote`."
        )
    table = pd.DataFrame(_answers(source), columns=[*DUEL, "rater", "yes", "no", "ties", "skips"])
    return without_repeats(table, ["caption", "rival"], source)


def pool_choices(answers: pd.DataFrame, name: SourceLike) -> pd.DataFrame:
    duels = answers.groupby(DUEL, sort=False, as_index=False)[["yes", "no", "ties", "skips"]].sum()
    duels["votes"] = duels.yes + duels.no + duels.ties
    duels = duels[(duels.skips <= MAX_SKIPS) & (duels.votes > 0)].reset_index(drop=True)
    if duels.empty:
        raise InputError(f"{name} holds no usable choices: no pair has an answer, and two skips at most. Rate more.")
    return duels.assign(share=(duels.yes + duels.ties / 2) / duels.votes, split=duels.image.map(split_of))


def _answers(source: Source) -> Iterator[tuple]:
    for record in answers_in(source):
        try:
            image, caption = photo_and_caption(record)
            rater = rater_of(record, source)
            rival = checked(cell_at(record.cells, "rival"))
            vote = as_text(cell_at(record.cells, "vote")).lower()
            if vote not in CHOICES:
                raise InputError(f"the vote is {vote!r}. Use one of {', '.join(CHOICES)}.")
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        # In a fixed random order, rows that differ only in their sides pool, and each side wins by chance alike.
        first, second = (position(f"{Path(image).name} {normalise(text)}") for text in (caption, rival))
        if first > second:
            caption, rival = rival, caption
            vote = _SWAPPED.get(vote, vote)
        yield image, caption, rival, rater, *(int(vote == choice) for choice in CHOICES)
