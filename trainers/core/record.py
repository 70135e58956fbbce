"""The list of the files that a run wrote, by which a later run tells them from the user's."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback

from vqar_reward.files import read_json, whole_file

FORMAT_VERSION = 1


class RunRecord:
    """A file is listed before it is written. While a checkpoint is, its folder stands for everything in it."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self._path = Path(folder, ".vqar-run.json")

    def exists(self) -> bool:
        return self._path.is_file()

    def files(self) -> set[Path]:
        """Those that are there now."""
        listed = self._listed()
        open_checkpoints = [self._folder / name for name in listed if name.endswith("/")]
        present = {self._folder / name for name in listed if (self._folder / name).is_file()}
        return present | files_in(open_checkpoints)

    def start(self, files: Iterable[Path]) -> None:
        self._write(self._names(files))

    def add(self, files: Iterable[Path]) -> None:
        """A trainer in the user's own script starts no record, and gets none."""
        if self.exists():
            self._write(self._listed() | self._names(files))

    def finish(self) -> None:
        """Give up the names that were never used."""
        self.start(self.files())

    def open(self, checkpoint: str) -> None:
        self._write(self._listed() | {f"{checkpoint}/"})

    def close(self, checkpoint: str) -> None:
        """List its files, and forget those of the checkpoints that it has displaced."""
        names = (self._listed() - {f"{checkpoint}/"}) | self._names(files_in([self._folder / checkpoint]))
        self._write({name for name in names if "/" not in name or (self._folder / name).exists()})

    def _names(self, files: Iterable[Path]) -> set[str]:
        return {path.relative_to(self._folder).as_posix() for path in files}

    def _listed(self) -> set[str]:
        """Never a path that leads out of the folder, since these are deleted."""
        names = read_json(self._path).get("files", [])
        return {name for name in names if not Path(name).anchor and ".." not in Path(name).parts}

    def _write(self, names: set[str]) -> None:
        with whole_file(self._path) as draft:
            draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "files": sorted(names)}, indent=1))


class RecordCheckpoints(TrainerCallback):
    """It goes after every callback that can ask for a checkpoint."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save and state.is_world_process_zero:
            RunRecord(args.output_dir).open(f"checkpoint-{state.global_step}")

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        PartialState().wait_for_everyone()  # Each process writes its own random state.
        if state.is_world_process_zero:
            RunRecord(args.output_dir).close(f"checkpoint-{state.global_step}")


def files_in(paths: Iterable[Path]) -> set[Path]:
    """Each file itself, and all that lie in each folder. A link counts as a file, and is not followed."""
    files = set()
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            files |= files_in(path.iterdir())
        elif path.exists() or path.is_symlink():
            files.add(path)
    return files
