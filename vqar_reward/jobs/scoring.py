"""Score every row of a source into a journal, from which the outputs are then written.

The journal is a folder with one small file for each chunk of rows. Processes take turns at the chunks, and a chunk
whose file matches its photos, captions and reward is never scored again.
"""

import hashlib
import json
import logging
import math
import re
import shutil
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from accelerate import PartialState
from tqdm.auto import tqdm

from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import each_pair
from vqar_reward.data.sources import Record, Source
from vqar_reward.errors import InputError
from vqar_reward.files import claim, read_json, whole_file
from vqar_reward.runtime import ahead, batched
from vqar_reward.scorers.base import Scorer
from vqar_reward.text.words import checked

logger = logging.getLogger(__name__)

CHUNK_ROWS = 256
MAX_DOWNLOAD_BYTES = 50 << 20
SHOWN_FAILURES = 10


Pair = tuple[Photo, str]
Result = float | list[str] | str  # a logit, the pruned caption in a list, or an error


class Task(NamedTuple):
    """What a job does to each pair."""

    fingerprint: str
    work: Callable[[list[Photo], list[str]], list]

    @classmethod
    def scoring(cls, reward: Scorer) -> "Task":
        return cls(reward.fingerprint, lambda photos, captions: reward.logits(photos, captions).tolist())

    @classmethod
    def pruning(cls, reward: Scorer, threshold: float) -> "Task":
        prune = partial(reward.ability("prune"), threshold=threshold)
        return cls(f"{reward.fingerprint} {threshold}", lambda *pairs: [[text] for text in prune(*pairs)])


class Scored(NamedTuple):
    record: Record
    result: Any

    @property
    def error(self) -> str | None:
        return self.result if isinstance(self.result, str) else None

    @property
    def logit(self) -> float:
        return math.nan if self.error else self.result

    @property
    def pruned(self) -> str | None:
        return None if self.error else self.result[0]


@dataclass
class Job:
    source: Source
    journal: Path
    strict: bool = False
    fetch_urls: bool = False

    def run(self, task: Task, processes: PartialState) -> None:
        """Do this process's chunks, and wait for the others."""
        shown = processes.is_main_process
        with tqdm(self.source, "Scoring", unit=" rows", disable=not shown, delay=1) as records:
            chunks = enumerate(batched(records, CHUNK_ROWS))
            own = self._read_ahead(islice(chunks, processes.process_index, None, processes.num_processes))
            resumed = sum(len(rows) * self._journal_chunk(task, number, pairs, rows) for number, pairs, rows in own)
        if resumed:
            logger.info("Kept the scores of %d rows from an interrupted run.", resumed)
        processes.wait_for_everyone()

    def results(self, task: Task) -> Iterator[Scored]:
        """Do every row now, in this process and with no journal."""
        for _, pairs, records in self._read_ahead(enumerate(batched(self.source, CHUNK_ROWS))):
            yield from self._checked(records, _results(task, pairs))

    def __iter__(self) -> Iterator[Scored]:
        for number, records in enumerate(batched(self.source, CHUNK_ROWS)):
            yield from map(Scored, records, json.loads(self._path(number).read_bytes())["results"])

    def reported(self) -> Iterator[Scored]:
        """Every row. It reports those that failed, and raises at the end if all did."""
        rows = failures = 0
        for row in self:
            rows, failures = rows + 1, failures + bool(row.error)
            if row.error and failures <= SHOWN_FAILURES:
                logger.warning("%s: %s", row.record.where, row.error)
            yield row
        if failures == rows:
            self.forget()
            raise InputError(f"None of the {failures:,} rows could be scored. --images names the folder of the photos.")
        if failures:
            logger.warning("%d of %d rows failed. They have an empty result and an `error`.", failures, rows)

    def logits(self) -> np.ndarray:
        """One for each row, and NaN where it failed."""
        return np.fromiter((row.logit for row in self.reported()), np.float32)

    def photo(self, record: Record) -> Photo:
        if isinstance(record.image, InputError):
            raise record.image
        if record.image is None:
            raise InputError("The image cell is empty. Name a photo.")
        if isinstance(record.image, list):
            raise InputError(f"The row has {len(record.image)} images, and a caption describes one. Keep one a row.")
        if isinstance(record.image, str):
            if not self.fetch_urls:
                raise InputError(f"{record.image} is a URL. Pass --fetch-urls to download it.")
            return Photo(_download(record.image), record.image)
        return Photo(record.image)

    def claim_journal(self) -> None:
        def is_journal(folder: Path) -> bool:
            return folder.is_dir() and all(re.fullmatch(r"\d+\.json|.*\.writing", p.name) for p in folder.iterdir())

        claim([self.journal], [self.source], is_journal)

    def forget(self) -> None:
        shutil.rmtree(self.journal)

    def _path(self, number: int) -> Path:
        return self.journal / f"{number}.json"

    def _read_ahead(self, chunks: Iterable[tuple[int, list[Record]]]) -> Iterator[tuple[int, list, list[Record]]]:
        """Each chunk with its pairs. The next one's photos are hashed and checked while the model works on this one."""

        def with_pairs(chunk: tuple[int, list[Record]]) -> tuple[int, list[Pair | str], list[Record]]:
            photos: dict[Path | str, Photo] = {}
            return chunk[0], [self._pair(record, photos) for record in chunk[1]], chunk[1]

        return ahead(with_pairs, chunks, distance=1, threads=1)

    def _journal_chunk(self, task: Task, number: int, pairs: list[Pair | str], records: list[Record]) -> bool:
        """Whether the chunk was there already."""
        content = [pair if isinstance(pair, str) else (pair[0].key, pair[1]) for pair in pairs]
        fingerprint = hashlib.sha256(json.dumps([task.fingerprint, content]).encode()).hexdigest()
        saved = read_json(self._path(number))
        if not (known := saved.get("fingerprint") == fingerprint):
            saved = {"fingerprint": fingerprint, "results": _results(task, pairs)}
            with whole_file(self._path(number)) as draft:
                draft.write_text(json.dumps(saved))
        self._checked(records, saved["results"])
        return known

    def _checked(self, records: list[Record], results: list[Result]) -> list[Scored]:
        rows = list(map(Scored, records, results))
        for row in (row for row in rows if self.strict and row.error):
            raise InputError(f"{row.record.where}: {row.error} Without --strict, the job goes on past such rows.")
        return rows

    def _pair(self, record: Record, photos: dict[Path | str, Photo]) -> Pair | str:
        """The row's photo and caption, or what is wrong with them. `photos` saves reading one twice."""
        if record.caption is None:
            return "The row has no caption. Add one, or name the column with --caption-column."
        try:
            checked(record.caption)
            name = record.image if isinstance(record.image, Path | str) else record.where
            if name not in photos:
                photo = self.photo(record)
                photo.check()
                _ = photo.key
                photos[name] = photo
        except InputError as error:
            return str(error)
        return photos[name], record.caption


def _results(task: Task, pairs: list[Pair | str]) -> list[Result]:
    done = iter(each_pair(task.work, [pair for pair in pairs if not isinstance(pair, str)]))
    return [pair if isinstance(pair, str) else next(done) for pair in pairs]


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read(MAX_DOWNLOAD_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"{url} could not be downloaded: {error}.") from None
    if len(content) > MAX_DOWNLOAD_BYTES:
        raise InputError(f"{url} is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MB. Resize it.")
    return content
