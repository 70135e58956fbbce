"""Outputs that appear whole or not at all, and never in place of an input or of somebody else's file."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vqar_reward.errors import InputError

Inputs = Iterable[str | os.PathLike | None]
_INCOMING = ".incoming"


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.writing")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def whole_folder(folder: Path, last: str) -> Iterator[Path]:
    """A folder to write to, whose entries join `folder` if the block ends well. See `move_in` for `last`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".writing", ".", folder) as draft:
        yield Path(draft)
        move_in(Path(draft), folder, last)


@contextmanager
def whole_model(folder: Path, last: str) -> Iterator[Path]:
    """As `whole_folder`, and however the process dies, `newest_whole(folder)` holds the old model or the new one.

    No system replaces several files in one step. So one rename puts a whole copy of the new ones in a subfolder, which
    readers prefer until all are in place.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".writing", ".", folder) as holder:
        (draft := Path(holder, "draft")).mkdir()
        yield draft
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
    if (incoming := newest_whole(folder)) != folder:
        with tempfile.TemporaryDirectory(".writing", ".", folder) as holder:
            move_in(shutil.copytree(incoming, Path(holder, "copy")), folder, last)
            incoming.rename(Path(holder, "done"))


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A folder to write to, which takes the place of an absent or empty `folder` if the block ends well."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".writing", ".", folder.parent) as beside:
        (draft := Path(beside, folder.name)).mkdir()
        yield draft
        if folder.exists():
            folder.rmdir()
        draft.rename(folder)


def move_in(draft: Path, folder: Path, last: str) -> None:
    """`last` is the file that readers open first. It is absent while old and new files are mixed."""
    (folder / last).unlink(missing_ok=True)
    for path in sorted(draft.iterdir(), key=lambda path: path.name == last):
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
            raise InputError(f"{path} exists, and this command did not write it. Choose another output, or move it.")
        _check_writable(path)


def reserve_results(folder: Path, names: Iterable[str], inputs: Inputs, summary: str, key: str) -> None:
    """`names` in `folder` are from an earlier run of this command if the JSON file `summary` there has its `key`."""
    earlier = {key, "format_version"} <= read_json(folder / summary).keys()
    reserve([folder / name for name in (*names, summary)], inputs, lambda _: earlier)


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
