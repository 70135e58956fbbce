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
from vqar_reward.data import routes
from vqar_reward.data.cells import as_text, cell_at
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

MAX_PAIRS = 100_000  # All are held in memory, and every photo is opened before the page starts.
_TOO_MANY = f"There are over {MAX_PAIRS:,} pairs, which is the limit. Rate a sample."


@dataclass
class _Candidate:
    """One distinct caption of a photo."""

    text: str
    review_reason: str
    authors: list[str] = field(default_factory=list)
    files: set[int] = field(default_factory=set)  # the indices of the sources that have it

    @property
    def source(self) -> str:
        return "; ".join(dict.fromkeys(self.authors))


def read_pairs(sources: Iterable[Source], task: Task = "votes", known: Sequence[Path] = ()) -> list[Pair]:
    """The distinct pairs, at random places. Copies of a photo go by the first one's name, and `known` came first.

    Of a table that `route` wrote, only the rows for review are read.
    """
    by_photo = _candidates(sources, task, known)
    if not by_photo:
        raise InputError(
            "There is nothing to rate. Each row needs an `image` and a `caption`, and any `route` must be `review`."
        )
    arrange = _duels if task == "pairs" else _singles
    all_pairs = (pair for image, candidates in by_photo.items() for pair in arrange(image, candidates))
    pairs = list(islice(all_pairs, MAX_PAIRS + 1))
    if len(pairs) > MAX_PAIRS:
        raise InputError(_TOO_MANY)
    images = dict.fromkeys(pair.image for pair in pairs)
    if not pairs:
        raise InputError(
            "No photo has two different captions to choose from. Pass every captioner's file at once. "
            "If you did, they all wrote the same captions."
        )
    if left_out := len(by_photo) - len(images):
        logger.warning("Left out %d photos that do not have two different captions.", left_out)
    for image in tqdm(images, desc="Checking photos", delay=2):
        Photo(image).open()
    return pairs


def uncertain_first(pairs: list[Pair], reward: "Scorer") -> list[Pair]:
    """Order the train split's pairs by how much the reward's heads disagree on their probability.

    The dev and test splits keep their random places among them, so whenever rating stops they are a fair sample.
    So do spot checks.
    """
    train = [pair for pair in pairs if split_of(pair.image.name) == "train" and pair.review_reason != routes.SPOT_CHECK]
    photos = [pair.image for pair in train]
    captions = [pair.caption for pair in train]
    logits = as_ensemble(reward).ensemble_logits(photos, captions, progress=True)
    disagreement = expit(logits).std(1)
    ranks = rankdata(-disagreement, "ordinal")
    moved = {
        pair: pair._replace(place=float(rank) / len(train), review_reason=pair.review_reason or routes.UNCERTAIN)
        for pair, rank in zip(train, ranks, strict=True)
    }
    return [moved.get(pair, pair) for pair in pairs]


def _candidates(sources: Iterable[Source], task: Task, known: Sequence[Path]) -> dict[Path, list[_Candidate]]:
    content = cache(content_of)
    path_by_content = {content(image): image for image in reversed(known)}
    candidates: dict[tuple[Path, str], _Candidate] = {}
    empty_rows = 0
    for file_index, source in enumerate(sources):
        for record, reason in _to_rate(source, task):
            if not isinstance(record.image, Path):
                raise InputError(f"{record.where}: the image cell must hold a path. Save the photos as files.")
            if not _has_text(record, task):
                empty_rows += 1
                continue
            image = record.image.parent.resolve() / record.image.name  # A link's own name decides its split.
            first_copy = path_by_content.setdefault(content(image), image)
            key = first_copy, spelling(record.caption, task)
            candidate = candidates.setdefault(key, _Candidate(record.caption, reason))
            candidate.review_reason = min(candidate.review_reason, reason, key=routes.REASONS.index)
            candidate.authors.append(_origin(source, record.cells))
            candidate.files.add(file_index)
            if len(candidates) > MAX_PAIRS:
                raise InputError(_TOO_MANY)
    if empty_rows and candidates:
        logger.warning("Left out %d rows with no caption.", empty_rows)
    by_photo = defaultdict(list)
    for (image, _), candidate in candidates.items():
        by_photo[image].append(candidate)
    return by_photo


def _to_rate(source: Source, task: Task) -> Iterator[tuple[Record, str]]:
    """The records that the gate has not decided, each with its reason for review."""
    decided = 0
    for record in source:
        try:
            reason = routes.review_reason(record.cells)
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        if reason and task != "votes":
            raise InputError(
                f"The task `{task}` needs a random sample, and a reward chose the rows of {source}. "
                "Pass the captions as they were before `route`."
            )
        if reason == routes.DECIDED:
            decided += 1
            continue
        photo = as_text(cell_at(record.cells, "review_photo"))
        is_found = photo and not source.images and Path(photo).is_file()
        yield record._replace(image=Path(photo)) if is_found else record, reason
    if decided:
        logger.info("Left out the %s rows of %s whose route is not `review`.", f"{decided:,}", source)


def _has_text(record: Record, task: Task) -> bool:
    try:
        is_filled = record.caption is not None and bool(normalise(record.caption))
    except InputError as error:
        raise InputError(f"{record.where}: {error}") from None
    return is_filled and (task != "claims" or bool(split_claims(record.caption)))


def _singles(image: Path, candidates: list[_Candidate]) -> Iterator[Pair]:
    """A photo's captions stay together. Scattered, an unfinished queue would hold few photos with two rated."""
    for candidate in candidates:
        offset = 1e-9 * position(normalise(candidate.text))  # It shuffles them, and is too small to part them.
        yield Pair(
            image, candidate.text, candidate.source, _place(image) + offset, review_reason=candidate.review_reason
        )


def _duels(image: Path, candidates: list[_Candidate]) -> Iterator[Pair]:
    """Captions from different files, or else any two. Every photo has its first turn before any has its second."""
    files = {file for candidate in candidates for file in candidate.files}
    duels: Iterator[tuple[_Candidate, _Candidate]] = combinations(candidates, 2)
    if len(files) > 1:
        duels = ((first, second) for first, second in duels if len(first.files | second.files) > 1)

    def random_position(duel: tuple[_Candidate, _Candidate]) -> float:
        first, second = duel
        return position(image.name + first.text + second.text)

    shuffled = sorted(islice(duels, MAX_PAIRS + 1), key=random_position)
    for turn, (first, second) in enumerate(shuffled):
        yield Pair(image, first.text, first.source, turn + _place(image), second.text, second.source)


def _place(image: Path) -> float:
    return position(f"queue {image.name}")


def _origin(source: Source, cells: Row) -> str:
    if column := find_column(cells, "source"):
        return str(cells[column])
    return f"{source.name}, step {cells['step']}" if "step" in cells else str(source.name)
