"""The members of a tar file, and the stretches of it that hold none although they should."""

import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from tarfile import BLOCKSIZE, RECORDSIZE, TarInfo
from typing import BinaryIO, NamedTuple

_END_MARK = 2 * BLOCKSIZE  # of zeros
_MAGIC_FIELD = slice(257, 262)  # where a tar header holds "ustar"


class Gap(NamedTuple):
    """Bytes that are no member's. `tarfile` would take them for the end of the archive."""

    start: int
    end: int
    may_be_a_seam: bool = False  # It looks as the end of a whole archive does, and another follows.


def read_archive(path: Path) -> list[TarInfo | Gap]:
    """In their order, without folders. A link has the place and size of its target, if that is in the archive."""
    with path.open("rb") as file:
        entries = list(_entries(file, path.stat().st_size))
    files = {posixpath.normpath(info.name): info for info in entries if isinstance(info, TarInfo) and info.isfile()}
    for index, info in enumerate(entries):
        if isinstance(info, TarInfo) and info.isfile():
            files[posixpath.normpath(info.name)] = info  # Of two with one name, a link means the latest before it.
        elif isinstance(info, TarInfo) and (target := files.get(_target(info))):
            entries[index] = _as_file(info, target)
    return [entry for entry in entries if isinstance(entry, Gap) or not entry.isdir()]


def _entries(file: BinaryIO, size: int) -> Iterator[TarInfo | Gap]:
    start: int | None = 0
    while start is not None:
        end = file.seek(start)
        with suppress(tarfile.TarError), tarfile.TarFile(fileobj=file) as archive:
            for info in archive:
                if archive.offset > size:
                    break
                end = archive.offset
                yield info
        start = _next_header(file, end + BLOCKSIZE)
        gap_end = start or size
        is_padding = _is_padding(file, end, gap_end)
        if start is not None or not is_padding:
            yield Gap(end, gap_end, is_padding and _is_aligned(end, gap_end))


def _next_header(file: BinaryIO, start: int) -> int | None:
    file.seek(start)
    for block in iter(partial(file.read, BLOCKSIZE), b""):
        if block[_MAGIC_FIELD] == b"ustar":
            with suppress(tarfile.HeaderError):
                TarInfo.frombuf(block, "utf-8", "replace")
                return file.tell() - BLOCKSIZE
    return None


def _is_padding(file: BinaryIO, start: int, end: int) -> bool:
    """Whether these bytes end an archive: the mark, and zeros up to a whole record."""
    record = RECORDSIZE
    if end % RECORDSIZE:  # `tar -b` makes it a power of two.
        record = max(RECORDSIZE, _largest_power_of_two_dividing(end))
    file.seek(start)
    return _END_MARK <= end - start < _END_MARK + record and not file.read(end - start).strip(b"\0")


def _is_aligned(start: int, end: int) -> bool:
    """Whether padding would end there: at a record of the usual size or a larger one, or right after the mark."""
    return end % RECORDSIZE == 0 or _largest_power_of_two_dividing(end) > RECORDSIZE or end - start == _END_MARK


def _largest_power_of_two_dividing(number: int) -> int:
    return number & -number  # In two's complement, the two have only the lowest set bit in common.


def _target(link: TarInfo) -> str:
    folder = posixpath.dirname(link.name) if link.issym() else ""
    return posixpath.normpath(posixpath.join(folder, link.linkname))


def _as_file(link: TarInfo, target: TarInfo) -> TarInfo:
    info = copy(link)
    info.type = tarfile.REGTYPE
    info.linkname = ""
    info.size = target.size
    info.offset_data = target.offset_data
    info.pax_headers = {name: value for name, value in link.pax_headers.items() if name != "linkpath"}
    return info
