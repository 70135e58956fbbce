"""What a table says of the captioner that wrote it, and so whether a reward can speak for that captioner."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from vqar_reward.captioning.reward_parts import UNKNOWN, reward_parts
from vqar_reward.captioning.tuning import SEEN_IN_TRAINING, TUNED_ON
from vqar_reward.data.cells import as_text
from vqar_reward.data.records import Record
from vqar_reward.scorers.scorer import Scorer

_RERANKED = {"grade", "score"}  # the columns that `rerank` and its recipe add
_USUAL_REWARDS = "vqar", "cosine", "grade", "tally"  # by kind. An unknown reward is taken for any of these.


class Origin(NamedTuple):
    """Of one captioner's captions. `compare` writes it to `metrics.json`."""

    is_stated: bool  # A table from another program says nothing of its captioner.
    reward_parts: list[str]  # of the rewards that tuned the captioner, or chose among its captions
    flattered: Literal["yes", "perhaps", "no"]  # by the reward that measures it now
    has_all_photos: bool  # whether every photo that it trained on is known


def origin_of(records: Iterable[Record], reward: Scorer) -> Origin:
    is_stated = False
    has_all_photos = True
    parts: set[str] = set()
    for record in records:
        is_stated |= SEEN_IN_TRAINING in record.cells
        has_all_photos &= cell_of(record, SEEN_IN_TRAINING) != UNKNOWN
        parts.update(cell_of(record, TUNED_ON).split())
        if record.cells.keys() >= _RERANKED:
            parts.add(UNKNOWN)
    flattered: Literal["yes", "perhaps", "no"] = "no"
    if parts & reward_parts(reward.description, reward.fingerprint):
        flattered = "yes"
    elif UNKNOWN in parts and reward.kind in _USUAL_REWARDS:
        flattered = "perhaps"
    return Origin(is_stated, sorted(parts), flattered, has_all_photos)


def cell_of(record: Record, column: str) -> str:
    return as_text(record.cells.get(column)).lower()
