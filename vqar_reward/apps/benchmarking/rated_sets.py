"""A set to measure scorers on, and how a user's own ratings or choices become one."""

from typing import NamedTuple

import pandas as pd

from vqar_reward.apps.benchmarking import trials
from vqar_reward.data.choices import load_choices
from vqar_reward.data.ratings import load_split, task_of
from vqar_reward.data.sources import Source, SourceLike
from vqar_reward.errors import InputError


class RatedSet(NamedTuple):
    title: str
    about: str
    protocol: trials.Protocol
    rows: pd.DataFrame  # with an `image` each


def read_own_set(ratings: SourceLike) -> RatedSet:
    source = Source.of(ratings)
    if task_of(source) != "pairs":
        return RatedSet(str(source), "Your own ratings.", trials.on_votes, load_split(source, "test"))
    choices = load_choices(source)
    decided = choices[choices.share != 0.5]
    if decided.empty:
        raise InputError(f"Every choice in {source} is a tie, so no scorer can be right or wrong. Rate more.")
    first_won = decided.share > 0.5
    better = decided.caption.where(first_won, decided.rival)
    worse = decided.rival.where(first_won, decided.caption)
    rows = pd.DataFrame({"image": decided.image, "better": better, "worse": worse})
    return RatedSet(str(source), "Your own choices between two captions, without ties.", trials.on_choices, rows)
