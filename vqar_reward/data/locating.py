"""From what an image cell says to the photo that it means, in the same way for every format."""

import base64
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from cachetools import LRUCache

from vqar_reward.data.cells import as_text, unpacked
from vqar_reward.data.folders import is_photo, photos_in
from vqar_reward.data.images import PHOTO_SUFFIXES
from vqar_reward.errors import InputError
from vqar_reward.text.words import visible

LONGEST_NAME = 1024  # characters. A longer cell is taken for something other than a path.
_ID = re.compile(r"(\d{1,30})(?:\.0)?")  # pandas turns ids into floats once one is missing.
# A file's name gives an id only if it is nothing else, or has COCO's form. Digits at the end of a hash are no id.
_NUMBERED = re.compile(r"(\d+)|.*_(\d{12})")
_BASE64 = re.compile(r"(?:data:[^,]*;base64,|(?=/9j/|iVBORw0K|R0lGOD|UklGR|[^.]{1024}))([\w+/=\r\n]{32,})", re.ASCII)
_LABEL_STUDIO = re.compile(r"(?:https?://[^/]+)?/data/local-files/?\?d=([^&]+)")  # how it links to a local file
# Shops and forms export several photos in one cell. A URL may hold commas and bars itself, and a path spaces.
_BETWEEN_URLS = re.compile(r"[\s,;|]+(?=https?://)")
_AFTER_SUFFIX = "|".join(f"(?<={re.escape(suffix)})" for suffix in sorted(PHOTO_SUFFIXES))
_BETWEEN_PATHS = re.compile(rf"(?=[\s,;|])(?:{_AFTER_SUFFIX})(?:\s*[,;|\n]\s*(?=\S)|\s+(?=\S*[/\\]))", re.IGNORECASE)


class Located(NamedTuple):
    image: Any
    fault: str | None = None  # why there is no such photo, where a search has shown it


class PhotoFinder:
    """A path is taken as it is. A search is for what cannot be one here, and it never chooses between two photos.

    Args:
        root: The folder that relative paths start at.
        is_named: Whether the user named `root`. Then paths from another machine are looked for there.
        keeps_urls: Whether URLs stay so, even if a photo in `root` has their name.
        names: Photos' names by their id.
    """

    def __init__(
        self,
        root: Path,
        notify: Callable[[str], None],
        is_named: bool = False,
        keeps_urls: bool = False,
        names: Mapping[str, str] | None = None,
    ) -> None:
        self.root = root
        self._notify = notify
        self._is_named = is_named
        self._keeps_urls = keeps_urls
        self._names = names
        self._absolute_root = _absolute(root)
        self._foreign_folders: LRUCache[str, bool] = LRUCache(4096)  # Many rows share a folder.
        self._indexes: dict[Hashable, dict[Hashable, list[Path]]] = {}
        self._called: dict[Path, str] = {}  # the name by which each photo was found

    def locate(self, cell: Any) -> Located:
        cell = unpacked(cell)
        cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
        if isinstance(cell, dict) and isinstance(cell.get("path"), str) and not cell.get("bytes"):
            located = self.locate(cell["path"])  # `datasets` keeps a path as it was given, so it may start here.
            if _is_file(cell["path"]) and not _is_file(located.image):
                return Located(Path(cell["path"]))
            return located
        if not isinstance(cell, str | int | float):
            return Located(cell)
        text = visible(as_text(cell)).strip()
        if text.startswith(("http://", "https://")):
            urls = _BETWEEN_URLS.split(text)
            return Located(urls if len(urls) > 1 else self._copy_of(text) or text)
        if embedded := _BASE64.fullmatch(text):
            return _decoded(embedded[1])
        if len(text) > LONGEST_NAME:
            return Located(None, f"The image cell has {len(text):,} characters, so it is no path. Check the column.")
        if len(paths := _BETWEEN_PATHS.split(text)) > 1 and not _is_file(self.root / text):
            return Located(paths)
        return self._linked_file(text) if text else Located(None)

    def name_of(self, bare_name: str) -> str | None:
        """The path from `root` of the photo that it means, if there is one."""
        image, fault = self.locate(bare_name)
        return self.name_from_root(image) if isinstance(image, Path) and not fault else None

    def name_from_root(self, photo: Path) -> str:
        return (photo.relative_to(self.root) if photo.is_relative_to(self.root) else photo).as_posix()

    def _linked_file(self, name: str) -> Located:
        """Tools that show photos in a browser export links, in which a space is `%20`. So may a file's own name be."""
        if link := _LABEL_STUDIO.fullmatch(name):
            return self._file(unquote(link[1]))
        as_written = self._file(name)
        if "%" not in name or _is_file(as_written.image):
            return as_written
        unescaped = self._file(unquote(name))
        return unescaped if _is_file(unescaped.image) else as_written

    def _file(self, name: str) -> Located:
        if number := _ID.fullmatch(name):
            name = number[1]
        if self._names is not None and not is_photo(name):
            if name not in self._names:
                return Located(None, f"No photo has the id {name}. Check --annotations.")
            name = self._names[name]
        if "\\" in name and not os.path.lexists(self.root / name):  # written on Windows
            name = name.replace("\\", "/")
        if not name.isascii():
            name = _as_on_disk(self.root, name)
        path = self.root / name
        folder = name[: name.rfind("/") + 1]
        is_foreign = self._is_named and self._is_foreign(folder)
        if (is_photo(name) and not is_foreign) or _is_file(path):
            return Located(path)
        if photo := self._search(name, is_foreign):
            return Located(photo)
        if name.isdecimal():
            return Located(
                path,
                f"No photo in {self.root} is named by the id {name}. Pass --annotations with the COCO file that "
                "gives each id's file_name, or --images with the photos' folder.",
            )
        return Located(path, f"No photo in {self.root} is named {path.name}. Pass --images with its folder.")

    def _copy_of(self, url: str) -> Path | None:
        if self._keeps_urls or not self._is_named:
            return None
        if _LABEL_STUDIO.fullmatch(url):
            photo = self._linked_file(url).image
            return photo if _is_file(photo) else None
        try:
            parts = urlsplit(url)
        except ValueError:
            return None
        return self._search(f"{parts.netloc}/{unquote(parts.path)}", is_foreign=True)

    def _is_foreign(self, folder: str) -> bool:
        if (known := self._foreign_folders.get(folder)) is None:
            known = self._foreign_folders[folder] = self._leads_elsewhere(folder)
        return known

    def _leads_elsewhere(self, folder: str) -> bool:
        """Whether it lies outside `root`, or in a subfolder that `root` does not have."""
        if not (path := _absolute(self.root / folder)).is_relative_to(self._absolute_root):
            return True
        outermost = path.relative_to(self._absolute_root).parts[:1]
        return bool(outermost) and not os.path.isdir(self.root.joinpath(*outermost))  # noqa: PTH112

    def _search(self, name: str, is_foreign: bool) -> Path | None:
        path = PurePath(_composed(name))
        # Where a folder here has the name of the photo's own, a namesake in any other is another photo.
        knows_folder = path.parent.name and (not is_foreign or path.parent.name in self._folders)
        matches = self._namesakes(path.name, path.parent.name if knows_folder else None)
        if is_foreign:
            shared = {photo: _shared_folders(self._absolute_root / photo, path) for photo in matches}
            most = max(shared.values(), default=0)
            matches = [photo for photo in matches if shared[photo] == most]
        elif path.parent.name:
            folder = _absolute(self.root / name).parent
            matches = [photo for photo in matches if _absolute(self.root / photo).parent == folder]
        if len(matches) > 1:
            raise InputError(
                f"{name!r} matches both {matches[0].as_posix()} and {matches[1].as_posix()} in {self.root}. "
                "Pass --images with a folder that holds one."
            )
        if not matches:
            return None
        earlier_name = self._called.setdefault(matches[0], name)
        if _composed(earlier_name) != _composed(name):
            raise InputError(
                f"Both {earlier_name!r} and {name!r} match {self.root / matches[0]}, and they may be two photos. "
                "Write each path as it is from that folder."
            )
        if is_foreign:
            self._notify("Photos whose paths lead elsewhere are found by their names, in the folder of --images.")
        return self.root / matches[0]

    def _namesakes(self, name: str, folder: str | None) -> list[Path]:
        """The photos that go by `name`: with its extension or without, or as an id."""
        if is_photo(name):
            return self._having(_name, name, folder)
        if not (name.isdecimal() and _ID.fullmatch(name)):
            return self._having(_stem, name, folder)
        padded_alike = self._having(_stem, name, folder) if name != str(int(name)) else []
        return padded_alike or self._having(_id, int(name), folder)

    def _having(self, key_of: Callable[[Path], Hashable], key: Hashable, folder: str | None) -> list[Path]:
        """The photos with that key, in `folder` or in any. Each way of looking up gets its index when first used."""
        kind = key_of, folder is None
        if kind not in self._indexes:
            self._indexes[kind] = defaultdict(list)
            for photo in self._photos:
                photo_folder = None if folder is None else self._folder_of(photo)
                self._indexes[kind][key_of(photo), photo_folder].append(photo)
        return self._indexes[kind].get((key, folder), [])

    def _folder_of(self, photo: Path) -> str:
        return _composed(photo.parent.name or self._absolute_root.name)

    @cached_property
    def _photos(self) -> list[Path]:
        return photos_in(self.root)

    @cached_property
    def _folders(self) -> set[str]:
        return set(map(self._folder_of, self._photos))


def _as_on_disk(root: Path, name: str) -> str:
    """macOS may store an accent apart from its letter, where a keyboard types one character. Folders may differ."""
    prefix = ""
    for part in re.findall(r"[^/]+|/", name):
        spellings = (prefix + form for form in (part, _composed(part), unicodedata.normalize("NFD", part)))
        prefix = next((path for path in spellings if os.path.lexists(root / path)), prefix + part)
    return prefix


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _name(photo: Path) -> str:
    return _composed(photo.name)


def _stem(photo: Path) -> str:
    return _composed(photo.stem)


def _id(photo: Path) -> int | None:
    return int(digits[1] or digits[2]) if (digits := _NUMBERED.fullmatch(photo.stem)) else None


def _shared_folders(photo: PurePath, named: PurePath) -> int:
    """How many of the folders around them have the same names, from the inside out."""
    shared = 0
    for folder, named_folder in zip(reversed(photo.parent.parts), reversed(named.parent.parts), strict=False):
        if _composed(folder) != named_folder:
            break
        shared += 1
    return shared


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  It settles `..`, and leaves links alone.


def _is_file(path: Any) -> bool:
    return isinstance(path, str | Path) and os.path.isfile(path)  # noqa: PTH113  A name may be too long for pathlib.


def _decoded(text: str) -> Located:
    try:
        return Located({"bytes": base64.b64decode(f"{text}=="), "path": None})
    except ValueError:
        return Located(None, "The image cell holds base64 that is cut short. Write the table again.")
