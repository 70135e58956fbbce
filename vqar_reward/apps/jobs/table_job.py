"""A job whose rows all go to one output: a table, or a folder of photos."""

import logging
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate import PartialState

from vqar_reward.apps.jobs import routing
from vqar_reward.apps.jobs.coverage import Coverage
from vqar_reward.apps.jobs.outputs import pruned_copy, write_folder, write_table
from vqar_reward.apps.jobs.pair_tasks import Task
from vqar_reward.apps.jobs.scoring import Job, finished
from vqar_reward.apps.jobs.selection import Rule, best_of_each_photo
from vqar_reward.data import routes
from vqar_reward.data.shards import Copy
from vqar_reward.files import whole_output

logger = logging.getLogger(__name__)


class Output(NamedTuple):
    path: Path
    is_folder: bool = False


@dataclass(frozen=True)
class TableJob:
    """Each method does the work, and logs a summary."""

    job: Job
    output: Output
    rejected: Output | None = None
    gallery: Path | None = None

    def score(self, task: Task, processes: PartialState) -> None:
        with self._finished(task, processes) as coverage:
            write_table(self.job.source, self.job.__iter__, self.output.path)
            self._write_gallery(task)
            logger.info("Wrote %s rows to %s", f"{coverage.rows:,}", self.output.path)

    def filter(self, task: Task, rule: Rule, processes: PartialState) -> None:
        with self._finished(task, processes) as coverage:
            kept = rule.mask(self.job.logits())
            self._write(self.output, kept)
            if self.rejected:
                self._write(self.rejected, ~kept)
            self._write_gallery(task, kept)
            logger.info("Wrote %s of %s rows to %s", f"{kept.sum():,}", coverage.total, self.output.path)

    def rerank(self, task: Task, processes: PartialState) -> None:
        with self._finished(task, processes) as coverage:
            grades = np.fromiter((row.grade for row in self.job), np.float32)
            kept = best_of_each_photo(grades, self.job.source)
            write_table(self.job.source, self.job.__iter__, self.output.path, ("grade", "score"), kept)
            self._write_gallery(task, kept)
            logger.info("Wrote the best %s of %s rows to %s", f"{kept.sum():,}", coverage.total, self.output.path)

    def route(self, task: Task, router: routing.Router, processes: PartialState) -> None:
        with self._finished(task, processes) as coverage:
            write_table(self.job.source, self.job.__iter__, self.output.path, routing.COLUMNS, more_cells=router.cells)
            counts = Counter(reason or route for route, reason in map(router.decide, self.job))
            reviewed = counts[routes.DOUBTFUL] + counts[routes.SPOT_CHECK]
            summary = (
                f"{counts[routes.PUBLISH]:,} to publish, {reviewed:,} to review ({counts[routes.SPOT_CHECK]:,} of them "
                f"as spot checks) and {counts[routes.REJECT]:,} to reject"
            )
            logger.info("Wrote %s rows to %s: %s.", f"{coverage.rows:,}", self.output.path, summary)
            logger.info("%s That holds for captions like those that the gate was set on.", router.gate.promise)

    def prune(self, task: Task, processes: PartialState) -> None:
        job = self.job
        path, is_folder = self.output
        with self._finished(task, processes) as coverage:
            if is_folder:
                write_folder(job.source, ((row, pruned_copy(row)) for row in job), path)
            else:
                write_table(job.source, job.__iter__, path, ("pruned",))
            changed = sum(row.is_pruned for row in job)
            logger.info("Pruned %s of %s captions, and wrote %s", f"{changed:,}", coverage.total, path)
            if is_folder and (dropped := sum(not row.pruned for row in job)):
                logger.info("%s failed or lost every claim, and are left out.", f"{dropped:,}")

    def _finished(self, task: Task, processes: PartialState) -> AbstractContextManager[Coverage]:
        tables = [output.path for output in (self.output, self.rejected) if output and not output.is_folder]
        return finished([self.job], task, processes, tables)

    def _write(self, output: Output, kept: np.ndarray) -> None:
        if output.is_folder:
            write_folder(self.job.source, zip(self.job, map(Copy, kept), strict=True), output.path)
        else:
            write_table(self.job.source, self.job.__iter__, output.path, kept=kept)

    def _write_gallery(self, task: Task, kept: np.ndarray | None = None) -> None:
        if self.gallery:
            from vqar_reward.apps.jobs.gallery import write_gallery  # Only a report needs matplotlib.

            with whole_output(self.gallery) as draft:
                write_gallery(self.job, self.job.logits(), task.reward, draft, kept)
