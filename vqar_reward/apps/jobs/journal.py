"""What a job has found out so far, on the disk, so that the same command resumes it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vqar_reward.files import read_json, whole_file

FORMAT_VERSION = 3  # It added `grade`. The results of an earlier version are found again.


class Result(NamedTuple):
    """One row's. It has a `logit`, a `pruned` caption or an `error`."""

    logit: float | None = None
    grade: float | None = None  # beside the logit, for a job that chooses among a photo's captions
    pruned: str | None = None
    error: str | None = None
    is_damage: bool = False  # The row is no sample, but a stretch of a shard that cannot be read.
    digest: str | None = None  # of the task, the photo and the caption. An error has none, and so is tried again.


class Entry(NamedTuple):
    """For one unit of work: a chunk of rows, or a shard."""

    results: list[Result]
    notes: dict[str, Any]


@dataclass(frozen=True)
class Journal:
    """A folder with a small file for each entry, which one process writes and any may read."""

    folder: Path

    def read(self, name: str) -> Entry:
        """Empty if there is none in this format."""
        saved = read_json(self._path(name))
        if saved.get("format_version") != FORMAT_VERSION:
            return Entry([], {})
        return Entry([Result(**fields) for fields in saved["results"]], saved["notes"])

    def write(self, name: str, results: list[Result], **notes: Any) -> None:
        saved = {"format_version": FORMAT_VERSION, "notes": notes, "results": list(map(_fields_that_are_set, results))}
        with whole_file(self._path(name)) as draft:
            draft.write_text(json.dumps(saved))

    def forget(self) -> None:
        shutil.rmtree(self.folder)

    @staticmethod
    def holds_chunks(folder: Path) -> bool:
        """Whether it holds a table's entries and their drafts, and nothing else."""

        def is_chunk(path: Path) -> bool:
            return path.stem.isdecimal() and read_json(path).keys() == {"format_version", "notes", "results"}

        return folder.is_dir() and all(path.match(".*.writing") or is_chunk(path) for path in folder.iterdir())

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.json"


def _fields_that_are_set(result: Result) -> dict[str, Any]:
    defaults = Result._field_defaults
    return {name: value for name, value in result._asdict().items() if value is not defaults[name]}
