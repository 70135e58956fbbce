"""A job in which a shard is the unit of work: processes share the shards, and a finished one is never done again."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from vqar_reward.errors import InputError
from vqar_reward.files import read_json, whole_file
from vqar_reward.jobs.outputs import MARK, claim_folder
from vqar_reward.jobs.scoring import SHOWN_FAILURES, Job, Result, Scored, Task

logger = logging.getLogger(__name__)

Writer = Callable[[Path, list[Scored], Path], int]  # from a shard and its rows to a file; it gives the rows written


class ShardJob:
    def __init__(self, job: Job, folder: Path, suffix: str) -> None:
        """Each shard's output has its name in `folder`, with `suffix`."""
        self._job, self._folder, self._suffix, self.shards = job, folder, suffix, job.source.shards
        name, count = Counter(shard.stem for shard in self.shards).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} shards are named {name}.tar, and their outputs would be one. Run them apart.")
        claim_folder(folder, self.shards, resumes=True)
        if strangers := [s for s in self.shards if self._output(s).exists() and not self._notes(s).exists()]:
            raise InputError(f"{self._output(strangers[0])} exists, and this command did not write it. Move it.")

    def logits(self, task: Task, processes: PartialState) -> dict[Path, np.ndarray]:
        """Of every shard, for a rule that needs them all. `write` then finds the work done."""
        for shard in self._own(processes):
            self._rows(task, shard)
        processes.wait_for_everyone()
        results = {shard: read_json(self._notes(shard))["results"] for shard in self.shards}
        return {
            s: np.array([np.nan if isinstance(r, str) else r for r in own], np.float32) for s, own in results.items()
        }

    def write(self, task: Task, processes: PartialState, rule: str, writer: Writer) -> Counter[str]:
        """`rule` names all that `writer` depends on. Returns the counts of `rows`, `written` and `failed`."""
        counts: Counter[str] = Counter()
        for shard in self._own(processes):
            notes = read_json(self._notes(shard))
            if (notes.get("stamp"), notes.get("rule")) != (self._stamp(task, shard), rule) or not self._output(
                shard
            ).exists():
                rows = self._rows(task, shard)
                self._note(task, shard, [row.result for row in rows])  # Until it is written, no rule holds.
                written = writer(shard, rows, self._output(shard))
                notes = self._note(task, shard, [row.result for row in rows], rule=rule, written=written)
            errors = [(at, result) for at, result in enumerate(notes["results"], start=1) if isinstance(result, str)]
            for at, error in errors[: SHOWN_FAILURES // 2] + errors[SHOWN_FAILURES // 2 :][-1:]:  # Damage is the last.
                logger.warning("%s, sample %d: %s", shard, at, error)
            counts.update(rows=len(notes["results"]), written=notes["written"], failed=len(errors))
        counts = sum(gather_object([counts]), Counter())
        if counts["failed"] == counts["rows"]:
            raise InputError(
                f"None of the {counts['rows']:,} samples could be scored. Each needs a photo and a caption."
            )
        return counts

    def _own(self, processes: PartialState) -> Iterator[Path]:
        processes.wait_for_everyone()  # Every process has claimed the folder before any writes to it.
        own = self.shards[processes.process_index :: processes.num_processes]
        return iter(tqdm(own, "Scoring", unit=" shards", disable=not processes.is_main_process, delay=1))

    def _rows(self, task: Task, shard: Path) -> list[Scored]:
        job, notes = replace(self._job, source=replace(self._job.source, name=shard)), read_json(self._notes(shard))
        if notes.get("stamp") == self._stamp(task, shard):
            return list(map(Scored, job.source, notes["results"]))
        rows = list(job.results(task))
        self._note(task, shard, [row.result for row in rows])
        return rows

    def _note(self, task: Task, shard: Path, results: list[Result], **more: object) -> dict:
        notes = {"stamp": self._stamp(task, shard), "results": results, **more}
        with whole_file(self._notes(shard)) as draft:
            draft.write_text(json.dumps(notes))
        return notes

    def _stamp(self, task: Task, shard: Path) -> str:
        source, stat = self._job.source, shard.stat()
        parts = (
            task.fingerprint,
            source.caption_column,
            source.encoding,
            self._job.strict,
            stat.st_size,
            stat.st_mtime_ns,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _output(self, shard: Path) -> Path:
        return self._folder / f"{shard.stem}{self._suffix}"

    def _notes(self, shard: Path) -> Path:
        return self._folder / MARK / f"{self._output(shard).name}.json"
