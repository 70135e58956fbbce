"""WebDataset shards, as records and as copies that keep some of their samples."""

import glob
import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from braceexpand import braceexpand

from vqar_reward.data.cells import paths_in, places
from vqar_reward.data.folders import is_photo
from vqar_reward.data.images import Member
from vqar_reward.data.records import Record
from vqar_reward.data.samples import Sample, samples_in
from vqar_reward.data.tables import Row, decoded
from vqar_reward.errors import InputError
from vqar_reward.files import whole_file
from vqar_reward.text.chat_output import without_hidden_text

OWN_COLUMNS = ("shard", "key", "image", "caption")
_LARGEST_TEXT = 1 << 20  # bytes. A text member is read whole, so this bounds the memory that one can take.
_NEIGHBOURS = "A sample's members must be neighbours, as `tar --sort=name` packs them."


class Copy(NamedTuple):
    """What becomes of a sample."""

    is_kept: bool
    caption: str | None = None  # takes the place of its own


def shards_in(name: str | Path) -> list[Path]:
    """The shards of a `.tar`, a folder of them, or a pattern with `*` or `{000..099}`. None for any other source."""
    if str(name).lower().endswith((".tar.gz", ".tgz")):
        raise InputError(f"{name} is compressed, and shards are read in place. Unpack it with `gunzip`.")
    if Path(name).is_dir():
        return sorted(Path(name).glob("[!.]*.tar"))
    if not str(name).lower().endswith(".tar"):
        return []
    patterns = [glob.escape(str(name))] if Path(name).is_file() else braceexpand(str(name), escape=False)
    by_pattern = {pattern: sorted(glob.glob(pattern)) for pattern in patterns}  # noqa: PTH207
    if absent := [pattern for pattern, paths in by_pattern.items() if not paths]:
        raise InputError(f"There is no shard at {absent[0]}. Check the path.")
    return [Path(path) for paths in by_pattern.values() for path in paths]


@dataclass(frozen=True)
class ShardReader:
    encoding: str | None = None
    image_column: str | None = None  # a kind of member, such as "png"
    caption_column: str | None = None  # a field of the sample's JSON, or a kind of member such as "long.txt"
    trigger_word: str | None = None

    def records(self, shard: Path) -> Iterator[Record]:
        """One for each sample, with its JSON's fields as cells. No photo is read. A fault takes the image's place."""
        for number, sample in enumerate(samples_in(shard), start=1):
            try:
                yield self._record(shard, number, sample)
            except InputError as fault:
                cells = dict(zip(OWN_COLUMNS, (shard.name, sample.key, None, ""), strict=True))
                yield Record(shard, number, cells, fault, "")

    def copy(self, shard: Path, target: Path, copies: Iterable[Copy]) -> None:
        """Byte for byte, but for the one member that a new caption, or one with hidden text, is in."""
        with whole_file(target) as draft, tarfile.open(draft, "w") as written:
            for sample, (is_kept, caption) in zip(samples_in(shard), copies, strict=True):
                if not is_kept:
                    continue
                changed = self._with_caption(shard, sample, caption)
                for kind, info in sample.members.items():
                    content = changed[kind] if kind in changed else _member(shard, info).read_bytes()
                    info = copy(info)
                    info.size = len(content)
                    info.pax_headers = {name: value for name, value in info.pax_headers.items() if name != "size"}
                    written.addfile(info, io.BytesIO(content))

    def _record(self, shard: Path, number: int, sample: Sample) -> Record:
        if sample.fault:
            raise sample.fault
        self._check_key(sample)
        fields = self._fields(shard, sample)
        photo = _member(shard, sample.members[self._photo_kind(sample)])
        kind = self._caption_member(sample, fields)
        caption = self._caption(shard, sample, fields)
        fault = None
        if caption is None:
            choices = [member for member in sample.members if member.endswith("txt")]
            if fields:
                choices += paths_in(fields)
            fix = f"Name one of {choices} with --caption-column." if choices else _NEIGHBOURS
            fault = f"The sample {sample.key} has no single text as its caption. {fix}"
        elif not kind and not self.caption_column:
            fields = {name: cell for name, cell in fields.items() if name != "caption"}  # It is the row's own.
        cells = {_free_name(name, fields) if name in OWN_COLUMNS else name: cell for name, cell in fields.items()}
        cells |= dict(zip(OWN_COLUMNS, (shard.name, sample.key, photo.name, caption), strict=True))
        record = Record(shard, number, cells, photo, caption, fault).judged(self.trigger_word)
        return record._replace(cells=cells | {"caption": record.written})

    def _caption(self, shard: Path, sample: Sample, fields: Row) -> str | None:
        if kind := self._caption_member(sample, fields):
            return self._text(shard, sample, kind).strip()
        cells = [holder[key] for holder, key in self._caption_places(fields)]
        return cells[0] if len(cells) == 1 and isinstance(cells[0], str) else None

    def _check_key(self, sample: Sample) -> None:
        """A photo with a dot in its name and a text of its own was meant as a sample, and not as a part of one."""
        named = {column.lower().lstrip(".") for column in (self.image_column, self.caption_column) if column}
        if named & sample.members.keys():
            return
        has_plain_member = any("." not in kind for kind in sample.members)
        texts = ("txt",) if has_plain_member else ("txt", "json")  # A mask, too, may have a JSON of its own.
        for kind in filter(is_photo, sample.members):
            if any(f"{kind.rpartition('.')[0]}.{text}" in sample.members for text in texts):
                raise InputError(
                    f"A sample's key ends at the first dot of a file's name, so {sample.members[kind].name} has the "
                    f"key '{sample.key}'. Rename the files without the other dots, and pack them again."
                )

    def _photo_kind(self, sample: Sample) -> str:
        kinds = [kind for kind in sample.members if is_photo(f"sample.{kind}")]
        if self.image_column:
            chosen = [kind for kind in sample.members if kind == self.image_column.lower().lstrip(".")]
        else:
            chosen = [kind for kind in kinds if "." not in kind] or kinds  # not a mask or a depth map
        if len(chosen) == 1:
            return chosen[0]
        if kinds:
            raise InputError(f"The sample {sample.key} has the photos {kinds}. Name one with --image-column.")
        raise InputError(f"The sample {sample.key} has no photo, only {list(sample.members)}. {_NEIGHBOURS}")

    def _caption_member(self, sample: Sample, fields: Row) -> str | None:
        """The kind of the member that is the caption, unless the caption is a field of the JSON."""
        if self.caption_column and self._caption_places(fields):
            return None
        kind = (self.caption_column or "txt").lower().lstrip(".")
        if kind in sample.members:
            return kind
        if self.caption_column or self._caption_places(fields):
            return None
        photo_kind = self._photo_kind(sample)
        return f"{photo_kind}.txt" if f"{photo_kind}.txt" in sample.members else None  # as in `dog.jpg.txt`

    def _caption_places(self, fields: Row) -> list[tuple[Any, str | int]]:
        return list(places(fields, self.caption_column or "caption", into_text=False))

    def _with_caption(self, shard: Path, sample: Sample, caption: str | None) -> dict[str, bytes]:
        """The member that the caption was read from, written anew in the encoding that it had, if it changes."""
        fields = self._fields(shard, sample)
        encoding = self.encoding or "utf-8"
        earlier = self._caption(shard, sample, fields) or ""
        caption = caption or without_hidden_text(earlier)
        if caption == earlier:
            return {}
        if kind := self._caption_member(sample, fields):
            return {kind: caption.encode(encoding)}
        ((holder, key),) = self._caption_places(fields)
        holder[key] = caption
        return {"json": json.dumps(fields).encode(encoding)}

    def _fields(self, shard: Path, sample: Sample) -> Row:
        try:
            fields = json.loads(self._text(shard, sample, "json")) if "json" in sample.members else {}
        except json.JSONDecodeError as error:
            member = _member(shard, sample.members["json"])
            raise InputError(f"{member} is not JSON: {error.msg}. Write it again.") from None
        return fields if isinstance(fields, dict) else {}

    def _text(self, shard: Path, sample: Sample, kind: str) -> str:
        member = _member(shard, sample.members[kind])
        if member.size > _LARGEST_TEXT:
            raise InputError(f"{member} is over {_LARGEST_TEXT >> 20} MB, which is the limit. Shorten it.")
        text = decoded(member.read_bytes(), self.encoding, member)
        if "\0" in text:
            raise InputError(f"{member} holds zero bytes. It is damaged, or needs --encoding utf-16.")
        return text


def _member(shard: Path, info: tarfile.TarInfo) -> Member:
    return Member(shard, info.name, info.offset_data, info.size)


def _free_name(name: str, fields: Row) -> str:
    return _free_name(f"json_{name}", fields) if name in fields else name
