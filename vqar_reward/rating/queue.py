"""Which pairs are rated, and in what order."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from scipy.special import expit
from scipy.stats import rankdata
from tqdm.auto import tqdm

from vqar_reward.data.images import Photo
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import position, split_of
from vqar_reward.data.store import Pair
from vqar_reward.data.tables import Row, find_column
from vqar_reward.errors import InputError
from vqar_reward.text.words import normalise, plain_style

if TYPE_CHECKING:
    from vqar_reward.scorers.base import Scorer

logger = logging.getLogger(__name__)

MAX_PAIRS = 100_000


def read_pairs(sources: Iterable[Source]) -> list[Pair]:
    """The distinct pairs, at random places. Copies of a photo go by the first one's name."""
    origins: dict[tuple[str, str], list[str]] = defaultdict(list)
    paths: dict[str, Path] = {}
    spellings: dict[str, str] = {}
    content = cache(lambda path: Photo(path).key)
    empty = 0
    for source in sources:
        for record in source:
            if not isinstance(record.image, Path):
                raise InputError(f"{record.where}: the image cell must hold a path. Save the photos as files.")
            try:
                caption = "" if record.caption is None else normalise(record.caption)
            except InputError as error:
                raise InputError(f"{record.where}: {error}") from None
            if caption:
                image = record.image.parent.resolve() / record.image.name  # A link's own name decides its split.
                paths.setdefault(content(image), image)
                spellings.setdefault(caption, plain_style(record.caption))
                origins[content(image), caption].append(_origin(source, record.cells))
            empty += not caption
            if len(origins) > MAX_PAIRS:
                raise InputError(f"There are over {MAX_PAIRS:,} pairs, which is the limit. Rate a sample.")
    if not origins:
        raise InputError("There is nothing to rate. Each row needs an `image` and a `caption`.")
    if empty:
        logger.warning("Left out %d rows with no caption.", empty)
    for image in tqdm(paths.values(), desc="Checking photos", delay=2):
        Photo(image).open()
    return [
        Pair(paths[key], spellings[caption], "; ".join(dict.fromkeys(names)), _place(paths[key], caption))
        for (key, caption), names in origins.items()
    ]


def uncertain_first(pairs: list[Pair], reward: "Scorer") -> list[Pair]:
    """Order the train split's pairs by how much the reward's heads disagree on their probability.

    The dev and test splits keep their random places among them, so whenever rating stops they are a fair sample.
    """
    train = [pair for pair in pairs if split_of(pair.image.name) == "train"]
    photos, captions = [pair.image for pair in train], [pair.caption for pair in train]
    ranks = rankdata(-expit(reward.ability("ensemble_logits")(photos, captions, progress=True)).std(1), "ordinal")
    places = {pair: float(rank) / len(train) for pair, rank in zip(train, ranks, strict=True)}
    return [pair._replace(place=places.get(pair, pair.place)) for pair in pairs]


def _place(image: Path, caption: str) -> float:
    """A photo's captions stay together. Scattered, an unfinished queue would hold few photos with two rated."""
    return position(f"queue {image.name}") + 1e-9 * position(caption)


def _origin(source: Source, cells: Row) -> str:
    if column := find_column(cells, "source"):
        return str(cells[column])
    return f"{source.name}, step {cells['step']}" if "step" in cells else str(source.name)
