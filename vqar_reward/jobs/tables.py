"""A job whose rows all go to one output: a table, or a folder of photos."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate import PartialState

from vqar_reward.data.shards import Copy
from vqar_reward.jobs.outputs import pruned_copy, write_folder, write_table
from vqar_reward.jobs.scoring import Job, finished
from vqar_reward.jobs.selection import Rule, best_of_each_photo
from vqar_reward.jobs.tasks import Task


class Output(NamedTuple):
    path: Path
    is_folder: bool = False


@dataclass(frozen=True)
class TableJob:
    """Each method does the work, and returns a summary."""

    job: Job
    output: Output
    rejected: Output | None = None
    gallery: Path | None = None

    def score(self, task: Task, processes: PartialState) -> str:
        with finished([self.job], task, processes):
            logits = self.job.logits()
            write_table(self.job.source, self.job.__iter__, self.output.path)
            self._write_gallery(task, logits)
        return f"Wrote {len(logits):,} rows to {self.output.path}"

    def filter(self, task: Task, rule: Rule, processes: PartialState) -> str:
        with finished([self.job], task, processes):
            logits = self.job.logits()
            kept = rule.mask(logits)
            self._write(self.output, kept)
            if self.rejected:
                self._write(self.rejected, ~kept)
            self._write_gallery(task, logits, kept)
        return f"Wrote {kept.sum():,} of {len(kept):,} rows to {self.output.path}"

    def rerank(self, task: Task, processes: PartialState) -> str:
        with finished([self.job], task, processes):
            logits = self.job.logits()
            kept = best_of_each_photo(np.fromiter((row.grade for row in self.job), np.float32), self.job.source)
            write_table(self.job.source, self.job.__iter__, self.output.path, ("grade", "score"), kept)
            self._write_gallery(task, logits, kept)
        return f"Wrote the best {kept.sum():,} of {len(kept):,} rows to {self.output.path}"

    def prune(self, task: Task, processes: PartialState) -> str:
        job, (path, is_folder) = self.job, self.output
        with finished([job], task, processes):
            changes = [row.pruned != row.record.caption and not row.error for row in job.reported()]
            if is_folder:
                write_folder(job.source, ((row, pruned_copy(row)) for row in job), path)
            else:
                write_table(job.source, job.__iter__, path, ("pruned",))
            dropped = sum(not row.pruned for row in job) if is_folder else 0
        summary = f"Pruned {sum(changes):,} of {len(changes):,} captions, and wrote {path}"
        return f"{summary}\n{dropped:,} failed or lost every claim, and are left out." if dropped else summary

    def _write(self, output: Output, kept: np.ndarray) -> None:
        if output.is_folder:
            write_folder(self.job.source, zip(self.job, map(Copy, kept), strict=True), output.path)
        else:
            write_table(self.job.source, self.job.__iter__, output.path, kept=kept)

    def _write_gallery(self, task: Task, logits: np.ndarray, kept: np.ndarray | None = None) -> None:
        if self.gallery:
            from vqar_reward.jobs.gallery import write_gallery  # Only a report needs matplotlib.

            write_gallery(self.job, logits, task.reward, self.gallery, kept)
