"""Score every row of a source into a journal, from which the outputs are then written.

Processes take turns at the chunks of rows. A pair that the journal holds for the same reward is never scored again.
"""

import logging
import math
import urllib.request
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from itertools import islice
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate import PartialState
from scipy.special import expit
from tqdm.auto import tqdm

from vqar_reward.apps.jobs.coverage import SHOWN_FAILURES, Coverage, Part, count_parts
from vqar_reward.apps.jobs.journal import Journal, Result
from vqar_reward.apps.jobs.pair_tasks import Pair, Task
from vqar_reward.data.images import Photo
from vqar_reward.data.records import Record
from vqar_reward.data.samples import Damage
from vqar_reward.data.sources import Source
from vqar_reward.errors import InputError
from vqar_reward.runtime import batched
from vqar_reward.text.words import checked

logger = logging.getLogger(__name__)

CHUNK_ROWS = 256  # The journal is written after each chunk, so this bounds the work that a killed process loses.
_MEGABYTE = 1024 * 1024
MAX_DOWNLOAD_BYTES = 50 * _MEGABYTE  # A download is held in memory.
_DOWNLOAD_TIMEOUT_SECONDS = 30


class Scored(NamedTuple):
    record: Record
    result: Result

    @property
    def error(self) -> str | None:
        return self.result.error

    @property
    def logit(self) -> float:
        return math.nan if self.result.logit is None else self.result.logit

    @property
    def score(self) -> float | None:
        return None if self.error else float(expit(np.float32(self.logit)))

    @property
    def grade(self) -> float:
        return math.nan if self.result.grade is None else self.result.grade

    @property
    def pruned(self) -> str | None:
        """With the trigger word that the reward was not shown."""
        text = self.result.pruned
        if not (text and self.record.trigger_word):
            return text
        return f"{self.record.trigger_word}, {text}" if self.is_pruned else self.record.written

    @property
    def is_pruned(self) -> bool:
        return not self.error and self.result.pruned != self.record.caption


class _Chunk(NamedTuple):
    number: int
    records: list[Record]
    pairs: dict[int, Pair]  # by their indices in `records`
    failures: dict[int, Result]  # of the other rows


@dataclass
class Job:
    source: Source
    journal: Journal
    stop_on_error: bool = False
    max_failed: float = 0.0

    def run(self, task: Task, processes: PartialState) -> None:
        """Do this process's chunks, and wait for the others."""
        resumed = 0
        with tqdm(self.source, "Scoring", unit=" rows", disable=not processes.is_main_process, delay=1) as records:
            chunks = enumerate(batched(records, CHUNK_ROWS))
            process_chunks = islice(chunks, processes.process_index, None, processes.num_processes)
            for chunk in self._prefetched(process_chunks):
                known = _by_digest(self.journal.read(str(chunk.number)).results)
                rows = _scored(task, chunk, known)
                self.journal.write(str(chunk.number), [row.result for row in rows])
                self._stop_at_error(rows)
                resumed += sum(row.result.digest in known for row in rows)
        if resumed:
            logger.info("Kept the scores of %d rows from an earlier run.", resumed)
        processes.wait_for_everyone()

    def results(self, task: Task, earlier: Iterable[Result]) -> Iterator[Scored]:
        """Do every row now and in this process, for a caller that journals them as one entry."""
        known = _by_digest(earlier)
        for chunk in self._prefetched(enumerate(batched(self.source, CHUNK_ROWS))):
            rows = _scored(task, chunk, known)
            self._stop_at_error(rows)
            yield from rows

    def __iter__(self) -> Iterator[Scored]:
        for number, records in enumerate(batched(self.source, CHUNK_ROWS)):
            results = self.journal.read(str(number)).results
            for record, result in zip(records, results, strict=True):
                yield Scored(record, result)

    def report(self) -> list[Part]:
        """Name the rows that failed, and count those of each file. It raises if all did."""
        parts = count_parts(self._reported())
        if all(part.failed == part.rows for part in parts):
            cause = self.usual_cause(self)
            self.journal.forget()
            raise InputError(f"None of the {sum(part.rows for part in parts):,} rows could be scored. {cause}")
        return parts

    def captions(self) -> Iterator[str]:
        return (record.caption for record in self.source if isinstance(record.caption, str))

    def usual_cause(self, rows: Iterable[Scored]) -> str:
        """The first of the commonest errors among the first rows. Those of one kind end in the same fix."""
        fixes = [(row.error.rpartition(". ")[2], row) for row in islice(rows, CHUNK_ROWS) if row.error]
        commonest, _ = Counter(fix for fix, _ in fixes).most_common(1)[0]
        row = next(row for fix, row in fixes if fix == commonest)
        cause = f"{row.record.where}: {row.error}"
        if cause.endswith("does not exist. Check the path.") and not self.source.images:
            cause += " --images names the folder of the photos."
        return cause

    def logits(self) -> np.ndarray:
        """One for each row, and NaN where it failed."""
        return np.fromiter((row.logit for row in self), np.float32)

    def photo(self, record: Record) -> Photo:
        if isinstance(record.image, InputError):
            raise record.image
        if record.image is None or isinstance(record.image, list):
            raise InputError(record.why_no_file)
        if isinstance(record.image, str):
            if not self.source.fetch_urls:
                raise InputError(f"{record.image} is a URL. Pass --fetch-urls, or --images with a folder that has it.")
            return Photo(_download(record.image), record.image)
        return Photo(record.image)

    def _reported(self) -> Iterator[tuple[Record, bool]]:
        failures = 0
        for record, result in self:
            if result.error:
                failures += 1
                if failures <= SHOWN_FAILURES or result.is_damage:
                    logger.warning("%s: %s", record.where, result.error)
            yield record, bool(result.error)

    def _prefetched(self, chunks: Iterable[tuple[int, list[Record]]]) -> Iterator[_Chunk]:
        """The next one's photos are hashed and checked while the model works on this one."""

        def with_pairs(number: int, records: list[Record]) -> _Chunk:
            chunk = _Chunk(number, records, pairs={}, failures={})
            photos: dict[Path | str, Photo] = {}
            for index, record in enumerate(records):
                try:
                    chunk.pairs[index] = self._pair(record, photos)
                except InputError as error:
                    chunk.failures[index] = Result(error=str(error), is_damage=isinstance(error, Damage))
            return chunk

        # On Ctrl-C, an executor would wait for its thread, which may have hundreds of stalled downloads before it.
        with ThreadPool(1) as pool:
            started: deque[AsyncResult[_Chunk]] = deque()
            for number, records in chunks:
                started.append(pool.apply_async(with_pairs, (number, records)))
                if len(started) > 1:
                    yield started.popleft().get()
            yield from (reading.get() for reading in started)

    def _pair(self, record: Record, photos: dict[Path | str, Photo]) -> Pair:
        """`photos` saves reading one twice."""
        if record.fault:
            raise InputError(record.fault)
        if record.caption is None:
            raise InputError("The row has no caption. Add one, or name the column with --caption-column.")
        checked(record.caption)
        name = record.image if isinstance(record.image, Path | str) else record.where
        if name not in photos:
            photo = self.photo(record)
            photo.check()
            _ = photo.key  # It is hashed now, in the thread that prefetches.
            photos[name] = photo
        return photos[name], record.caption

    def _stop_at_error(self, rows: list[Scored]) -> None:
        if not self.stop_on_error:
            return
        for row in rows:
            if row.error:
                raise InputError(f"{row.record.where}: {row.error} Without --stop-on-error, the job goes on past it.")


@contextmanager
def finished(
    jobs: Sequence[Job], task: Task, processes: PartialState, outputs: Sequence[Path] = ()
) -> Iterator[Coverage]:
    """Every process works on the jobs, and only the main one enters the block, which writes `outputs`.

    If too many rows failed, it raises after the block. The journals last until it ends well.
    """
    if processes.is_main_process:
        task.reward.announce(caption for job in jobs for caption in job.captions())
    for job in jobs:
        job.run(task, processes)
    if not processes.is_main_process:
        raise SystemExit(0)
    parts = [part for job in jobs for part in job.report()]
    coverage = Coverage(parts, min(job.max_failed for job in jobs))
    for output in outputs:
        coverage.check_overwrite(output)
    yield coverage
    for output in outputs:
        coverage.note(output)
    coverage.conclude()
    for job in jobs:
        job.journal.forget()


def _by_digest(results: Iterable[Result]) -> dict[str | None, Result]:
    return {result.digest: result for result in results if result.digest}


def _scored(task: Task, chunk: _Chunk, known: dict[str | None, Result]) -> list[Scored]:
    pair_results = task.results(list(chunk.pairs.values()), known)
    results = chunk.failures | dict(zip(chunk.pairs, pair_results, strict=True))
    return [Scored(record, results[index]) for index, record in enumerate(chunk.records)]


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
            content = response.read(MAX_DOWNLOAD_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"{url} could not be downloaded: {error}.") from None
    if len(content) > MAX_DOWNLOAD_BYTES:
        raise InputError(f"{url} is larger than the limit of {MAX_DOWNLOAD_BYTES // _MEGABYTE} MB. Resize it.")
    return content
