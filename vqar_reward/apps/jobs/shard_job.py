"""A job in which a shard is the unit of work: processes share the shards, and each shard has an output of its own."""

import base64
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from vqar_reward.apps.jobs.coverage import SHOWN_FAILURES, Coverage, Part, listed, rows_behind
from vqar_reward.apps.jobs.journal import Entry, Journal, Result
from vqar_reward.apps.jobs.outputs import MARK, TYPES, as_row, pruned_copy, reserve_folder
from vqar_reward.apps.jobs.pair_tasks import Task, digest
from vqar_reward.apps.jobs.scoring import Job, Scored
from vqar_reward.apps.jobs.selection import Rule
from vqar_reward.data.schemas import TEXT, joined, schema_of
from vqar_reward.data.shards import OWN_COLUMNS, Copy
from vqar_reward.data.sources import Source
from vqar_reward.data.writing import write_parquet
from vqar_reward.errors import InputError
from vqar_reward.files import OutputRecord, reserve, whole_output

logger = logging.getLogger(__name__)

Writer = Callable[[Path, list[Result], Path], int]  # writes a shard's output there, and counts the samples in it
_ADDED_COLUMNS = ("score", "error")
_LAST_COLUMNS = dict.fromkeys(OWN_COLUMNS, TEXT) | {name: TYPES[name] for name in _ADDED_COLUMNS}


class _Outcome(NamedTuple):
    shard: Path
    part: Part
    written: int | None  # None where the earlier output was kept


class ShardJob:
    """Each method does the work, and logs a summary."""

    def __init__(
        self, source: Source, folder: Path, suffix: str, stop_on_error: bool = False, max_failed: float = 0.0
    ) -> None:
        """Each shard's output has its name in `folder`, with `suffix`."""
        self._source = source
        self._shards = source.shards
        self._folder = folder
        self._suffix = suffix
        self._journal = Journal(folder / MARK)
        self._stop_on_error = stop_on_error
        self._max_failed = max_failed
        name, count = Counter(shard.stem for shard in self._shards).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} shards are named {name}.tar, and their outputs would be one. Run them apart.")
        reserve_folder(folder, self._shards, resumes=True)
        # Hashing every output would read terabytes, so each is checked for changes only when it is to be replaced.
        outputs = [self._output(shard) for shard in self._shards]
        reserve(filter(Path.exists, outputs), (), lambda path: OutputRecord(path).path.exists())

    def score(self, task: Task, processes: PartialState) -> None:
        """Write a table for each shard. All have the same columns, so they are written once all are scored."""
        process_shards = self._all_scored(task, processes)
        all_fields = joined(_unpacked(self._entry(shard).notes["columns"]) for shard in self._shards)
        fields = [field for field in all_fields if field.name not in _LAST_COLUMNS]
        schema = pyarrow.schema([*fields, *_LAST_COLUMNS.items()])

        def write(shard: Path, results: list[Result], target: Path) -> int:
            write_parquet(target, (as_row(row, _ADDED_COLUMNS) for row in self._rows(shard, results)), schema)
            return sum(not result.is_damage for result in results)

        self._write(process_shards, _packed(schema), write, processes)

    def filter(self, task: Task, rule: Rule, processes: PartialState) -> None:
        """Copy the samples that the rule keeps."""
        process_shards: Iterable[Path] = self._scored(task, processes)
        masks: dict[Path, np.ndarray] = {}
        if rule.threshold is None:  # The best share is that of all shards together.
            process_shards = self._all_scored(task, processes)
            logits = [_logits(self._entry(shard).results) for shard in self._shards]
            ends = np.cumsum(list(map(len, logits)))
            whole_mask = rule.mask(np.concatenate(logits))
            masks = dict(zip(self._shards, np.split(whole_mask, ends[:-1]), strict=True))

        def write(shard: Path, results: list[Result], target: Path) -> int:
            kept = masks[shard] if masks else rule.mask(_logits(results))
            return self._copy(shard, target, list(map(Copy, kept.tolist())))

        checksums = [zlib.crc32(mask.tobytes()) for mask in masks.values()]
        self._write(process_shards, digest(rule, checksums), write, processes)

    def prune(self, task: Task, processes: PartialState) -> None:
        """Copy the samples that keep a claim."""

        def write(shard: Path, results: list[Result], target: Path) -> int:
            return self._copy(shard, target, list(map(pruned_copy, self._rows(shard, results))))

        self._write(self._scored(task, processes), "prune", write, processes)

    def _scored(self, task: Task, processes: PartialState) -> Iterator[Path]:
        """This process's shards, each as soon as the journal has its results."""
        processes.wait_for_everyone()  # Every process has reserved the folder before any writes to it.
        if processes.is_main_process:
            task.reward.announce(caption for shard in self._shards for caption in self._job(shard).captions())
        process_shards = self._shards[processes.process_index :: processes.num_processes]
        for shard in tqdm(process_shards, "Scoring", unit=" shards", disable=not processes.is_main_process, delay=1):
            earlier, notes = self._entry(shard)
            stamp = self._stamp(task, shard)
            if notes.get("stamp") != stamp or any(result.error for result in earlier):
                rows = list(self._job(shard).results(task, earlier))
                if self._suffix == ".parquet":
                    notes["columns"] = _packed(schema_of(as_row(row, _ADDED_COLUMNS) for row in rows))
                notes["stamp"] = stamp
                self._journal.write(self._output(shard).name, [row.result for row in rows], **notes)
            yield shard

    def _all_scored(self, task: Task, processes: PartialState) -> list[Path]:
        """This process's shards, once the journal has the results of every process's."""
        process_shards = list(self._scored(task, processes))
        processes.wait_for_everyone()
        return process_shards

    def _stamp(self, task: Task, shard: Path) -> str:
        """While it holds, the shard is not read again. No copy can have another file's inode and time of change."""
        stat = shard.stat() if shard.exists() else shard.lstat()  # A dead link is read as damage.
        file = str(shard.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        return digest(task.fingerprint, repr(self._source.shard_reader), file)

    def _write(self, shards: Iterable[Path], rule: str, writer: Writer, processes: PartialState) -> None:
        """`rule` names all that `writer` depends on, besides a shard and its results."""
        outcomes = sorted(gather_object([self._written(shard, rule, writer) for shard in shards]))
        if processes.is_main_process:
            self._summarise(outcomes)

    def _written(self, shard: Path, rule: str, writer: Writer) -> _Outcome:
        results, notes = self._entry(shard)
        output = self._output(shard)
        part = _reported(shard, results)
        if not results and rows_behind(output):  # A shard of zeros is a sound tar file with no member.
            part = part._replace(is_damaged=True)
        coverage = Coverage([part], self._max_failed)
        if coverage.would_lose(output):
            return _Outcome(shard, part, None)
        made_from = digest(notes["stamp"], rule, results)
        if notes.get("made_from") != made_from or not output.exists():
            notes["made_from"] = None  # If the job is killed while it writes, the next run writes again.
            self._journal.write(output.name, results, **notes)
            with whole_output(output) as draft:
                notes |= {"made_from": made_from, "written": writer(shard, results, draft)}
            coverage.note(output)
            self._journal.write(output.name, results, **notes)
        return _Outcome(shard, part, notes["written"])

    def _summarise(self, outcomes: list[_Outcome]) -> None:
        coverage = Coverage([outcome.part for outcome in outcomes], self._max_failed)
        if kept := [self._output(outcome.shard).name for outcome in outcomes if outcome.written is None]:
            logger.warning(
                "These are kept from an earlier run, which could read more of their shards: %s. "
                "To have one replaced, delete it.",
                listed(kept),
            )
        elif coverage.failed == coverage.rows:
            shard = next((shard for shard, part, _ in outcomes if part.failed or part.is_damaged), None)
            if shard is None:
                raise InputError(f"{self._source} holds no samples. Check that the shards were written whole.")
            cause = self._job(shard).usual_cause(self._rows(shard, self._entry(shard).results))
            raise InputError(f"None of the {coverage.rows:,} samples could be scored. {cause}")
        written = sum(outcome.written or 0 for outcome in outcomes)
        logger.info("Wrote %s of %s samples to %s", f"{written:,}", coverage.total, self._folder)
        present = {*self._folder.glob("[!.]*.tar"), *self._folder.glob("[!.]*.parquet")}
        outputs = {self._output(shard) for shard in self._shards}
        if others := sorted(path.name for path in present - outputs):
            logger.warning("The folder also holds files that are not from this run: %s.", listed(others))
        coverage.conclude()

    def _copy(self, shard: Path, target: Path, copies: list[Copy]) -> int:
        self._source.shard_reader.copy(shard, target, copies)
        return sum(copy.is_kept for copy in copies)

    def _rows(self, shard: Path, results: list[Result]) -> Iterator[Scored]:
        records = self._job(shard).source
        return (Scored(record, result) for record, result in zip(records, results, strict=True))

    def _job(self, shard: Path) -> Job:
        return Job(replace(self._source, name=shard), self._journal, self._stop_on_error)

    def _entry(self, shard: Path) -> Entry:
        return self._journal.read(self._output(shard).name)

    def _output(self, shard: Path) -> Path:
        return self._folder / f"{shard.stem}{self._suffix}"


def _reported(shard: Path, results: list[Result]) -> Part:
    damage = [result.error for result in results if result.is_damage]
    failed = [
        (number, result.error)
        for number, result in enumerate(results, start=1)
        if result.error and not result.is_damage
    ]
    for error in damage[:SHOWN_FAILURES]:
        logger.warning("%s", error)
    for number, error in failed[:SHOWN_FAILURES]:
        logger.warning("%s, sample %d: %s", shard, number, error)
    return Part(shard.name, len(results) - len(damage), len(failed), bool(damage))


def _logits(results: list[Result]) -> np.ndarray:
    return np.array([result.logit for result in results], np.float32)  # None becomes NaN.


def _packed(schema: pyarrow.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _unpacked(text: str) -> pyarrow.Schema:
    return pyarrow.ipc.read_schema(pyarrow.py_buffer(base64.b64decode(text)))
