"""Photos in folders, and the text files beside them."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

from vqar_reward.data.images import PHOTO_SUFFIXES
from vqar_reward.data.tables import open_text
from vqar_reward.errors import InputError

TEXT_SUFFIXES = ".txt", ".caption", ".TXT"


def photos_in(root: Path) -> list[Path]:
    """Relative paths, through symbolic links too. Hidden files are thumbnails and macOS resource forks, not photos."""
    found, visited = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in visited:  # A link can lead back up.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted((n for n in subfolders if n[0] != "."), key=lambda n: (Path(folder, n).is_symlink(), n))
        paths = (Path(folder, name).relative_to(root) for name in names if name[0] != ".")
        found += [path for path in paths if path.suffix.lower() in PHOTO_SUFFIXES]
    return sorted(found)


def text_beside(photo: Path, encoding: str | None) -> str:
    """What the photo's `.txt` or `.caption` file says, if it has one."""
    for path in (photo.with_suffix(suffix) for suffix in TEXT_SUFFIXES):
        if path.is_file():
            with open_text(path, encoding) as file:
                return file.read()
    return ""


def photo_finder(root: Path, key_of: Callable[[Path], Hashable]) -> Callable[[Hashable], str | None]:
    """Looks a photo up by what a file calls it, such as its id, and refuses to guess between two."""
    by_key = defaultdict(list)
    for photo in photos_in(root):
        by_key[key_of(photo)].append(photo.as_posix())

    def find(key: Hashable) -> str | None:
        found = by_key.get(key, [])
        if len(found) > 1:
            raise InputError(
                f"{key!r} matches both {found[0]} and {found[1]} in {root}. Pass --images with a folder that holds one."
            )
        return found[0] if found else None

    return find
