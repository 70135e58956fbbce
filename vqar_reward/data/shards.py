"""WebDataset shards: tar files in which neighbouring members with one name before the first dot are a sample."""

import glob
import io
import json
import tarfile
from collections.abc import Callable, Iterator
from copy import copy
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

from braceexpand import braceexpand

from vqar_reward.data.images import PHOTO_SUFFIXES, Member
from vqar_reward.data.tables import Row, decoded
from vqar_reward.errors import InputError
from vqar_reward.files import whole_file

Sample = dict[str, tarfile.TarInfo]  # by what follows the key, such as "jpg" or "txt", in lower case
_LARGEST_TEXT = 1 << 20


def shards_in(name: str | Path) -> list[Path]:
    """The shards of a `.tar`, a folder of them, or a pattern with `*` or `{000..099}`. None for any other source."""
    if str(name).lower().endswith((".tar.gz", ".tgz")):
        raise InputError(f"{name} is compressed, and shards are read in place. Unpack it with `gunzip`.")
    if Path(name).is_dir():
        return sorted(Path(name).glob("[!.]*.tar"))
    if not str(name).lower().endswith(".tar"):
        return []
    patterns = [glob.escape(str(name))] if Path(name).is_file() else braceexpand(str(name), escape=False)
    found = {pattern: sorted(glob.glob(pattern)) for pattern in patterns}  # noqa: PTH207
    if absent := [pattern for pattern, paths in found.items() if not paths]:
        raise InputError(f"There is no shard at {absent[0]}. Check the path.")
    return [Path(path) for paths in found.values() for path in paths]


def read_shard(path: Path, encoding: str | None, caption_column: str | None) -> Iterator[Row]:
    """A row for each sample, with its JSON's fields. No photo is read. A fault takes the place of the image."""
    try:
        with path.open("rb") as file:
            for key, sample in _samples(file):
                yield _row(path, key, sample, encoding, caption_column)
    except tarfile.TarError as error:
        fault = InputError(f"The shard {path} is damaged from here on ({error}). Copy or download it again.")
        yield {"shard": path.name, "key": "", "image": fault, "caption": ""}


def write_shard(source: Path, target: Path, captions: Iterator[str | bool]) -> None:
    """Copy the samples for which `captions` is true, byte for byte. A text takes the place of the sample's caption."""
    with source.open("rb") as file, whole_file(target) as draft, tarfile.open(draft, "w") as written:
        for (key, sample), caption in zip(_until_damaged(_samples(file)), captions, strict=False):
            texts = {"txt": caption.encode()} if isinstance(caption, str) else {}
            members = dict.fromkeys(texts, tarfile.TarInfo(f"{key}.txt")) | sample
            for kind in sorted(members, key=lambda kind: kind not in sample) if caption else ():
                info = copy(members[kind])
                content = texts[kind] if kind in texts else _member(source, info).read_bytes()
                info.size, info.pax_headers = len(content), {k: v for k, v in info.pax_headers.items() if k != "size"}
                written.addfile(info, io.BytesIO(content))


def _samples(file: io.BufferedReader) -> Iterator[tuple[str, Sample]]:
    for key, infos in groupby(_files(file), lambda info: _split(info.name)[0]):
        yield key, {_split(info.name)[1]: info for info in infos}


def _files(file: io.BufferedReader) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for info in archive:
            if info.isfile() and not PurePosixPath(info.name).name.startswith("."):  # macOS adds hidden ones.
                yield info
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a broken header for the end.
            raise tarfile.ReadError("it is cut short, or a header is broken")


def _until_damaged(samples: Iterator[tuple[str, Sample]]) -> Iterator[tuple[str, Sample]]:
    try:
        yield from samples
    except tarfile.TarError:
        return


def _split(name: str) -> tuple[str, str]:
    folder, slash, file = name.rpartition("/")
    stem, _, kind = file.partition(".")
    return folder + slash + stem, kind.lower()


def _member(path: Path, info: tarfile.TarInfo) -> Member:
    return Member(path, info.name, info.offset_data, info.size)


def _row(path: Path, key: str, sample: Sample, encoding: str | None, caption_column: str | None) -> Row:
    def read(kind: str, parse: Callable = str) -> Any:
        member = _member(path, sample[kind])
        if member.size > _LARGEST_TEXT:
            raise InputError(f"{member} is over {_LARGEST_TEXT >> 20} MB, which is the limit. Shorten it.")
        try:
            return parse(decoded(member.read_bytes(), encoding, member))
        except json.JSONDecodeError as error:
            raise InputError(f"{member} is not JSON: {error.msg}. Write it again.") from None

    own: Row = {"shard": path.name, "key": key}
    photos = [_member(path, info) for kind, info in sample.items() if f".{kind.rpartition('.')[2]}" in PHOTO_SUFFIXES]
    try:
        fields = found if "json" in sample and isinstance(found := read("json", json.loads), dict) else {}
        text = "txt" in sample and not caption_column
        caption = str(read("txt")).strip() if text else fields.get(caption_column or "caption")
    except InputError as fault:
        return own | {"image": fault, "caption": ""}
    if not isinstance(caption, str | None):
        odd = InputError(f"The caption of {key} in {path} is not one text. Name another with --caption-column.")
        return own | {"image": odd, "caption": ""}
    photos = [photo for photo in photos if "." not in _split(photo.name)[1]] or photos  # not a mask or a depth map
    return fields | own | {"image": photos[0] if len(photos) == 1 else photos or None, "caption": caption}
