"""Outputs that appear whole or not at all, and never in place of an input or of somebody else's file.

A hidden record beside each output holds its files' hashes. A file is ours only while it has such a hash.

A killed process leaves a hidden draft, which the next one to write to that folder removes. A draft from another machine
or container is removed once it has been untouched for a week.
"""

import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

from vqar_reward.errors import InputError

Inputs = Iterable[str | os.PathLike | None]
FORMAT_VERSION = 1
_INCOMING = ".incoming"  # the subfolder in which `whole_model` keeps a whole copy while it replaces the files

# A process's number means something only on its host and, on Linux, within its container's namespace.
_MACHINE = uuid.uuid5(uuid.NAMESPACE_DNS, socket.gethostname() + Path("/proc/self/ns/pid").resolve().name).hex[:12]
_DRAFT = re.compile(r"\.vqar-(?P<machine>\w+)-(?P<process>\d+)-\w+\.writing")
_ABANDONED_AFTER = 7 * 24 * 3600  # seconds, for another machine's draft


class OutputRecord:
    """Of an output whose main file is `path`. Each has its own, so jobs that share a folder never write the same."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        self.path = path.with_name(f".{path.name}.vqar")
        saved = read_json(self.path)
        self._hashes: dict[str, list[str]] = saved.get("sha256", {})
        self.notes: dict[str, Any] = saved.get("notes", {})

    def owns(self, path: Path) -> bool:
        """Whether we wrote it, and it is unchanged since."""
        return path.name in self._hashes and path.is_file() and _hash(path) in self._hashes[path.name]

    def owned(self) -> list[Path]:
        paths = (self._folder / Path(name).name for name in self._hashes)  # never one outside the folder
        return list(filter(self.owns, paths))

    def note(self, **notes: Any) -> None:
        self.notes |= notes
        self._save()

    def give_up(self, name: str) -> None:
        if self._hashes.pop(name, None):
            self._save()

    def expect(self, drafts: Iterable[Path], present: Iterable[Path] = ()) -> None:
        """Call it before the files move in. Those that are `present` stay ours, in case the process dies meanwhile."""
        hashes = {draft.name: [_hash(draft)] for draft in drafts if draft.is_file()}
        for path in present:
            hashes[path.name].append(_hash(path))
        self._hashes = hashes
        self._save()

    def _save(self) -> None:
        with whole_file(self.path) as draft:
            draft.write_text(
                json.dumps({"format_version": FORMAT_VERSION, "sha256": self._hashes, "notes": self.notes})
            )


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well. For an output, see `whole_output`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_dead_drafts_once(path.parent.absolute())
    draft = path.with_name(_draft_name())
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def whole_output(path: Path) -> Iterator[Path]:
    """As `whole_file`, with a record by which a later run knows the file as ours. The draft has the same name."""
    with whole_folder(path.parent, path.name) as draft:
        yield draft / path.name


@contextmanager
def whole_folder(folder: Path, last: str) -> Iterator[Path]:
    """A folder to write to, whose files join `folder` if the block ends well. See `move_in` for `last`.

    They take the place of all that the earlier run wrote, so none of its files is left to pass for this run's.
    """
    with _draft_folder(folder) as draft:
        yield draft
        record = OutputRecord(folder / last)
        names = {path.name for path in draft.iterdir()}
        owned = record.owned()
        # The user may have written to the folder while the block ran.
        reserve([folder / name for name in names], (), lambda path: path in owned)
        # Without its summary, the earlier run may have been another command's.
        for path in owned:
            if path.name not in names and (folder / last).exists():
                path.unlink()
        record.expect(draft.iterdir(), [path for path in owned if path.name in names])
        move_in(draft, folder, last)


@contextmanager
def whole_model(folder: Path, last: str) -> Iterator[Path]:
    """As `whole_folder`, and however the process dies, `newest_whole(folder)` holds the old model or the new one.

    No system replaces several files in one step. So one rename puts a whole copy of the new ones in a subfolder, which
    readers prefer until all are in place.
    """
    with _draft_folder(folder) as holder:
        draft = holder / "draft"
        draft.mkdir()
        yield draft
        OutputRecord(draft / last).expect(draft.iterdir())
        _settle(folder, last)  # what a killed process left
        if (folder / last).exists():
            draft.rename(folder / _INCOMING)
        else:
            move_in(draft, folder, last)
    _settle(folder, last)


def newest_whole(folder: Path) -> Path:
    """Where to read what `whole_model` wrote."""
    return folder / _INCOMING if (folder / _INCOMING).is_dir() else folder


def _settle(folder: Path, last: str) -> None:
    """Put the files of the incoming copy in place, if there is one, and then remove it in one rename."""
    if (incoming := newest_whole(folder)) != folder:
        with _draft_folder(folder) as holder:
            move_in(shutil.copytree(incoming, holder / "copy"), folder, last)
            incoming.rename(holder / "done")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A folder to write to, which takes the place of an absent or empty `folder` if the block ends well."""
    folder = folder.resolve()
    with _draft_folder(folder.parent) as holder:
        draft = holder / folder.name
        draft.mkdir()
        yield draft
        if folder.exists():
            folder.rmdir()
        draft.rename(folder)


def move_in(draft: Path, folder: Path, last: str) -> None:
    """`last` is the file that readers open first. It is absent while old and new files are mixed."""
    paths = sorted(draft.iterdir(), key=lambda path: (path.name == last, path.name))
    if len(paths) > 1:
        (folder / last).unlink(missing_ok=True)
    for path in paths:
        if path.is_dir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
        path.replace(folder / path.name)


def reserve(paths: Iterable[Path], inputs: Inputs, is_ours: Callable[[Path], bool]) -> None:
    """Fail before the work if any of `paths` cannot be written, is or holds an input, or is not ours to replace."""
    sources = {Path(name).resolve(): name for name in inputs if name and Path(name).exists()}
    for path in paths:
        for source, name in sources.items():
            if source.is_relative_to(path.resolve()):
                raise InputError(f"{name} is an input, and the output would replace it. Choose another output.")
        if path.exists() and (path.is_dir() or path.stat().st_size) and not is_ours(path):
            raise InputError(
                f"{path} exists, and this command did not write it, or it has been changed since. "
                "Choose another output, or move it."
            )
        _check_writable(path)


def reserve_output(path: Path, inputs: Inputs) -> None:
    """For `whole_output`."""
    reserve([path], inputs, OutputRecord(path).owns)


def reserve_results(folder: Path, names: Iterable[str], inputs: Inputs, summary: str, key: str) -> None:
    """For `whole_folder`. An earlier run was another command's if the JSON file `summary` lacks this one's `key`."""
    sources = [Path(name) for name in inputs if name]
    record = OutputRecord(folder / summary)
    is_same_command = not (folder / summary).exists() or key in read_json(folder / summary)
    reserve([folder / name for name in (*names, summary)], sources, lambda path: is_same_command and record.owns(path))
    for source in map(Path.resolve, sources):
        if source.parent == folder.resolve():  # An output that the user passes back in must not be removed as stale.
            record.give_up(source.name)


def read_json(path: Path) -> dict:
    """The object in a file, or an empty one if there is no such thing."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def holds(path: Path, text: str) -> bool:
    return path.is_file() and text.encode() in path.read_bytes()


def _check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise InputError(f"{path} would lie inside {folder}, which is a file. Name a folder.")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another output.") from None


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _draft_name() -> str:
    return f".vqar-{_MACHINE}-{os.getpid()}-{uuid.uuid4().hex}.writing"


@contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    _remove_dead_drafts(parent)
    draft = parent / _draft_name()
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_dead_drafts(folder: Path) -> None:
    for draft in folder.glob(".vqar-*.writing"):
        with suppress(OSError):  # It is another user's, or another process has removed it.
            if not _is_dead(draft):
                continue
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink()


# A cache's folder gets millions of files, and cannot be listed for each.
_remove_dead_drafts_once = lru_cache(_remove_dead_drafts)


def _is_dead(draft: Path) -> bool:
    writer = _DRAFT.fullmatch(draft.name)
    if writer is None:
        return False
    if writer["machine"] == _MACHINE:
        return not psutil.pid_exists(int(writer["process"]))
    last_written = max(path.stat().st_mtime for path in (draft, *draft.rglob("*")))
    return time.time() - last_written > _ABANDONED_AFTER
