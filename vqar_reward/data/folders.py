"""Photos in folders, and the files beside them."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from vqar_reward.data.images import PHOTO_SUFFIXES
from vqar_reward.data.tables import decoded
from vqar_reward.errors import InputError

TEXT_SUFFIXES = ".txt", ".caption", ".TXT"
# What follows a photo's name in that of a picture made from it, such as `dog-masklabel.png`.
_DERIVED = re.compile(r"[-._](alpha|canny|condlabel|control|depth|mask|masklabel|matte|seg)[-._]?\d*\.\w+", re.I)


def is_photo(name: str | Path) -> bool:
    return os.path.splitext(name)[1].lower() in PHOTO_SUFFIXES  # noqa: PTH122  Much faster, and each row asks.


def photos_in(root: Path) -> list[Path]:
    """Relative paths, in order."""
    return sorted(folder / name for folder, names in _walk(root) for name in names if is_photo(name))


def families_in(root: Path) -> tuple[dict[Path, list[str]], list[Path]]:
    """Each photo, in order, with the names of its side files; and the files that belong to no photo.

    A side file's name starts with its photo's, as in `dog.txt`, `dog.jpg.json` or `dog_latents.npz`. A picture is one
    only if it is named as a mask or the like and has no text of its own, since `dog_2.jpg` is another photo.
    """
    families: dict[Path, list[str]] = {}
    strays = []
    for folder, names in _walk(root):
        pictures = list(filter(is_photo, names))
        present = set(names)
        starts = {start for name in pictures for start in (name, Path(name).stem)}
        by_start = defaultdict(list)
        for name in pictures:
            if _is_derived(name, starts, present):
                continue
            families[folder / name] = []
            by_start[name].append(folder / name)
            by_start[Path(name).stem].append(folder / name)
        for name in names:
            if folder / name in families:
                continue
            owners = next((by_start[start] for start in _starts(name) if start in by_start), [])
            for photo in owners:
                families[photo].append(name)
            if not owners:
                strays.append(folder / name)
    return dict(sorted(families.items())), sorted(strays)


def text_file(photo: Path) -> Path | None:
    """The photo's `.txt` or `.caption` file, if it has one."""
    return next((path for path in map(photo.with_name, _text_names(photo.name)) if path.is_file()), None)


def text_beside(photo: Path, encoding: str | None) -> str:
    path = text_file(photo)
    return decoded(path.read_bytes(), encoding, path) if path else ""


def _text_names(photo: str) -> list[str]:
    """`dog.txt` comes before `dog.jpg.txt`, in which downloaders also keep tags."""
    return [start + suffix for start in (Path(photo).stem, photo) for suffix in TEXT_SUFFIXES]


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder's path from `root` and its files, through links too. Hidden ones are thumbnails and the like."""

    def refuse(error: OSError) -> None:
        """`os.walk` would pass over the folder's photos without a word."""
        if isinstance(error, PermissionError) and Path(error.filename).name != "lost+found":
            raise InputError(f"The folder {error.filename} cannot be read. Allow that, or move it out of {root}.")

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in visited:  # A link can lead back up.
            subfolders.clear()
            continue
        visited.add(real)
        # Links come last, so that a folder which is also linked to is read under its own name.
        visible = [name for name in subfolders if name[0] != "."]
        subfolders[:] = sorted(visible, key=lambda name: (Path(folder, name).is_symlink(), name))
        yield Path(folder).relative_to(root), [name for name in names if name[0] != "."]


def _starts(name: str) -> list[str]:
    """What comes before each dot, dash and underscore, longest first."""
    return [name[: mark.start()] for mark in re.finditer(r"[-._]", name)][::-1]


def _is_derived(picture: str, photos: Collection[str], files: Collection[str]) -> bool:
    is_named_so = any(start in photos and _DERIVED.fullmatch(picture, len(start)) for start in _starts(picture))
    return is_named_so and not any(name in files for name in _text_names(picture))
