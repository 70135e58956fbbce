"""WebDataset's samples: neighbouring members of a tar file that have one name before the first dot."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath
from tarfile import TarInfo
from typing import NamedTuple

from vqar_reward.data.archives import Gap, read_archive
from vqar_reward.errors import InputError


class Damage(InputError):
    """It stands for a stretch of a shard that cannot be read, and for however many samples that held."""


class Sample(NamedTuple):
    key: str
    members: dict[str, TarInfo]  # by what follows the key, such as "jpg" or "txt", in lower case
    fault: InputError | None = None


def samples_in(shard: Path) -> Iterator[Sample]:
    """Every member is in one. So is any damage, as a sample without a key, and reading goes on after it."""
    try:
        entries = [entry for entry in read_archive(shard) if isinstance(entry, Gap) or not _is_hidden(entry)]
    except OSError as error:
        yield Sample("", {}, Damage(f"The shard {shard} cannot be read: {error.strerror}. Check the file."))
        return
    groups = [list(group) for _, group in groupby(entries, _key)]
    for index, group in enumerate(groups):
        if gaps := [entry for entry in group if isinstance(entry, Gap)]:
            yield Sample("", {}, _damage(shard, gaps))
            continue
        samples = _divided([entry for entry in group if isinstance(entry, TarInfo)])
        around = [entry for other in groups[max(index - 1, 0) : index + 2] for entry in other]
        if any(isinstance(entry, Gap) and not entry.may_be_a_seam for entry in around):
            fault = InputError(f"The sample {samples[0].key} lies next to the damage, and may not be whole.")
            samples = [sample._replace(fault=fault) for sample in samples]
        yield from samples


def _divided(members: list[TarInfo]) -> list[Sample]:
    """Members with one key are several samples if the same kinds come round again."""
    key = _split(members[0].name)[0]
    rounds: list[dict[str, TarInfo]] = [{}]
    for info in members:
        if (kind := _split(info.name)[1]) in rounds[-1]:
            rounds.append({})
        rounds[-1][kind] = info
    fault = None
    if any(by_kind.keys() != rounds[0].keys() for by_kind in rounds):
        fault = InputError(f"Several samples have the key {key}, and their members are mixed. Give each its own.")
    elif link := next((info for info in members if not info.isfile()), None):
        fault = InputError(f"{link.name} is a link to no file in the shard. Pack it with `tar --dereference`.")
    return [Sample(key, by_kind, fault) for by_kind in rounds]


def _damage(shard: Path, gaps: list[Gap]) -> Damage:
    start, end = gaps[0].start, gaps[-1].end
    if all(gap.may_be_a_seam for gap in gaps):
        return Damage(
            f"The shard {shard} is damaged, or is two tar files joined: bytes {start:,} to {end:,} are zeros. "
            "The samples on both sides are read. If it was not joined, copy or download it again."
        )
    how = f"bytes {start:,} to {end:,} hold no whole member" if end > start else f"it ends early, at byte {end:,}"
    return Damage(f"The shard {shard} is damaged, or is no plain tar file: {how}. Copy or download it again.")


def _key(entry: TarInfo | Gap) -> str | None:
    return None if isinstance(entry, Gap) else _split(entry.name)[0]


def _is_hidden(info: TarInfo) -> bool:
    return PurePosixPath(info.name).name.startswith(".")  # macOS adds such members.


def _split(name: str) -> tuple[str, str]:
    folder, slash, file = name.rpartition("/")
    stem, _, kind = file.partition(".")
    return folder + slash + stem, kind.lower()
