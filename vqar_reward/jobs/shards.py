"""A job in which a shard is the unit of work: processes share the shards, and a finished one is never done again."""

import hashlib
import json
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from vqar_reward.data.shards import write_shard
from vqar_reward.errors import InputError
from vqar_reward.files import read_json, whole_file
from vqar_reward.jobs.outputs import MARK, claim_folder, write_table
from vqar_reward.jobs.scoring import SHOWN_FAILURES, Job, Scored, Task
from vqar_reward.jobs.selection import at_least
from vqar_reward.stats import thresholds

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

    def filter(self, task: Task, processes: PartialState, cut: float | None, share: float) -> Counter[str]:
        """Write the samples that score `cut` or more; or with no cut, the best `share` of those in all shards."""
        masks, rule = {}, f"filter {cut}"
        if cut is None:
            logits = self._logits(task, processes)
            best = thresholds.top_share(np.concatenate(list(logits.values())), share)
            masks = dict(zip(logits, np.split(best, np.cumsum(list(map(len, logits.values())))[:-1]), strict=True))
            rule += f" {zlib.crc32(best.tobytes())}"

        def write_kept(shard: Path, rows: list[Scored], path: Path) -> int:
            kept = masks[shard] if cut is None else at_least(np.array([row.logit for row in rows], np.float32), cut)
            write_shard(shard, path, iter(kept.tolist()))
            return int(kept.sum())

        return self._write(task, processes, rule, write_kept)

    def prune(self, task: Task, processes: PartialState) -> Counter[str]:
        """Write the samples that keep a claim. A caption that loses nothing keeps its bytes."""

        def write_pruned(shard: Path, rows: list[Scored], path: Path) -> int:
            captions = [row.pruned == row.record.caption != "" or row.pruned or False for row in rows]
            write_shard(shard, path, iter(captions))
            return sum(map(bool, captions))

        return self._write(task, processes, "prune", write_pruned)

    def score(self, task: Task, processes: PartialState) -> Counter[str]:
        """Write a table for each shard."""

        def write_scores(shard: Path, rows: list[Scored], path: Path) -> int:
            write_table(replace(self._job.source, name=shard), rows.copy, path)
            return len(rows)

        return self._write(task, processes, "score", write_scores)

    def _write(self, task: Task, processes: PartialState, rule: str, writer: Writer) -> Counter[str]:
        """`rule` names all that `writer` depends on. Returns the counts of `rows`, `written` and `failed`."""
        counts: Counter[str] = Counter()
        for shard in self._own(processes):
            notes = self._known(task, shard) or {}
            if notes.get("rule") != rule or not self._output(shard).exists():
                rows = self._rows(task, shard)
                self._note(task, shard, rows)  # Until it is written, no rule holds.
                notes = self._note(task, shard, rows, rule=rule, written=writer(shard, rows, self._output(shard)))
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

    def _logits(self, task: Task, processes: PartialState) -> dict[Path, np.ndarray]:
        """Of every shard, for a rule that needs them all. `_write` then finds the work done."""
        for shard in self._own(processes):
            if self._known(task, shard) is None:
                self._note(task, shard, self._rows(task, shard))
        processes.wait_for_everyone()
        results = {shard: read_json(self._notes(shard))["results"] for shard in self.shards}
        return {
            s: np.array([np.nan if isinstance(r, str) else r for r in own], np.float32) for s, own in results.items()
        }

    def _own(self, processes: PartialState) -> Iterator[Path]:
        processes.wait_for_everyone()  # Every process has claimed the folder before any writes to it.
        own = self.shards[processes.process_index :: processes.num_processes]
        return iter(tqdm(own, "Scoring", unit=" shards", disable=not processes.is_main_process, delay=1))

    def _rows(self, task: Task, shard: Path) -> list[Scored]:
        job, notes = replace(self._job, source=replace(self._job.source, name=shard)), self._known(task, shard)
        return list(map(Scored, job.source, notes["results"]) if notes else job.results(task))

    def _known(self, task: Task, shard: Path) -> dict | None:
        notes = read_json(self._notes(shard))
        return notes if notes.get("stamp") == self._stamp(task, shard) else None

    def _note(self, task: Task, shard: Path, rows: list[Scored], **more: object) -> dict:
        notes = {"stamp": self._stamp(task, shard), "results": [row.result for row in rows], **more}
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
