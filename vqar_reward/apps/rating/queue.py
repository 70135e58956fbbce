"""Which pairs are rated, and in what order."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, islice
from pathlib import Path
from typing import TYPE_CHECKING

from scipy.special import expit
from scipy.stats import rankdata
from tqdm.auto import tqdm

from vqar_reward.claims.splitting import split_claims
from vqar_reward.data.images import Photo
from vqar_reward.data.sources import Record, Source
from vqar_reward.data.splits import position, split_of
from vqar_reward.data.store import Pair, Task, content_of, spelling
from vqar_reward.data.tables import Row, find_column
from vqar_reward.errors import InputError
from vqar_reward.scorers.capabilities import as_ensemble
from vqar_reward.text.words import normalise

if TYPE_CHECKING:
    from vqar_reward.scorers.scorer import Scorer

logger = logging.getLogger(__name__)

MAX_PAIRS = 100_000
_TOO_MANY = f"There are over {MAX_PAIRS:,} pairs, which is the limit. Rate a sample."


@dataclass
class _Candidate:
    """One distinct caption of a photo."""

    text: str
    authors: list[str] = field(default_factory=list)
    files: set[int] = field(default_factory=set)

    @property
    def source(self) -> str:
        return "; ".join(dict.fromkeys(self.authors))


def read_pairs(sources: Iterable[Source], task: Task = "votes", known: Sequence[Path] = ()) -> list[Pair]:
    """The distinct pairs, at random places. Copies of a photo go by the first one's name, and `known` came first."""
    by_photo = _candidates(sources, task, known)
    if not by_photo:
        raise InputError("There is nothing to rate. Each row needs an `image` and a `caption`.")
    arrange = _duels if task == "pairs" else _singles
    pairs = list(islice((pair for image, own in by_photo.items() for pair in arrange(image, own)), MAX_PAIRS + 1))
    if len(pairs) > MAX_PAIRS:
        raise InputError(_TOO_MANY)
    images = dict.fromkeys(pair.image for pair in pairs)
    if not pairs:
        raise InputError("No photo has two different captions to choose from. Pass every captioner's file at once.")
    if alone := len(by_photo) - len(images):
        logger.warning("Left out %d photos that do not have two different captions.", alone)
    for image in tqdm(images, desc="Checking photos", delay=2):
        Photo(image).open()
    return pairs


def uncertain_first(pairs: list[Pair], reward: "Scorer") -> list[Pair]:
    """Order the train split's pairs by how much the reward's heads disagree on their probability.

    The dev and test splits keep their random places among them, so whenever rating stops they are a fair sample.
    """
    train = [pair for pair in pairs if split_of(pair.image.name) == "train"]
    photos = [pair.image for pair in train]
    captions = [pair.caption for pair in train]
    ranks = rankdata(-expit(as_ensemble(reward).ensemble_logits(photos, captions, progress=True)).std(1), "ordinal")
    places = {pair: float(rank) / len(train) for pair, rank in zip(train, ranks, strict=True)}
    return [pair._replace(place=places.get(pair, pair.place)) for pair in pairs]


def _candidates(sources: Iterable[Source], task: Task, known: Sequence[Path]) -> dict[Path, list[_Candidate]]:
    content = cache(content_of)
    paths = {content(image): image for image in reversed(known)}
    found: dict[tuple[Path, str], _Candidate] = {}
    empty = 0
    for file, source in enumerate(sources):
        for record in source:
            if not isinstance(record.image, Path):
                raise InputError(f"{record.where}: the image cell must hold a path. Save the photos as files.")
            if not _has_text(record, task):
                empty += 1
                continue
            image = record.image.parent.resolve() / record.image.name  # A link's own name decides its split.
            key = paths.setdefault(content(image), image), spelling(record.caption, task)
            candidate = found.setdefault(key, _Candidate(record.caption))
            candidate.authors.append(_origin(source, record.cells))
            candidate.files.add(file)
            if len(found) > MAX_PAIRS:
                raise InputError(_TOO_MANY)
    if empty and found:
        logger.warning("Left out %d rows with no caption.", empty)
    by_photo = defaultdict(list)
    for (image, _), candidate in found.items():
        by_photo[image].append(candidate)
    return by_photo


def _has_text(record: Record, task: Task) -> bool:
    try:
        is_filled = record.caption is not None and bool(normalise(record.caption))
    except InputError as error:
        raise InputError(f"{record.where}: {error}") from None
    return is_filled and (task != "claims" or bool(split_claims(record.caption)))


def _singles(image: Path, candidates: list[_Candidate]) -> Iterator[Pair]:
    """A photo's captions stay together. Scattered, an unfinished queue would hold few photos with two rated."""
    for one in candidates:
        yield Pair(image, one.text, one.source, _place(image) + 1e-9 * position(normalise(one.text)))


def _duels(image: Path, candidates: list[_Candidate]) -> Iterator[Pair]:
    """Captions from different files, or else any two. Every photo has its first turn before any has its second."""
    has_rival_files = len(set().union(*(one.files for one in candidates))) > 1
    duels = (
        duel for duel in combinations(candidates, 2) if not has_rival_files or len(duel[0].files | duel[1].files) > 1
    )
    shuffled = sorted(islice(duels, MAX_PAIRS + 1), key=lambda duel: position(image.name + duel[0].text + duel[1].text))
    for turn, (one, other) in enumerate(shuffled):
        yield Pair(image, one.text, one.source, turn + _place(image), other.text, other.source)


def _place(image: Path) -> float:
    return position(f"queue {image.name}")


def _origin(source: Source, cells: Row) -> str:
    if column := find_column(cells, "source"):
        return str(cells[column])
    return f"{source.name}, step {cells['step']}" if "step" in cells else str(source.name)
