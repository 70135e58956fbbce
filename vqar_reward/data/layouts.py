"""Which of the ways of keeping photos and captions a name stands for, and which flags bear on each."""

from enum import Enum
from pathlib import Path

from pyarrow.parquet import read_schema

from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.folders import is_photo
from vqar_reward.data.shards import shards_in
from vqar_reward.data.tables import PHOTO_BYTES, is_table

# A folder that holds one of these is read through it.
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# So are Kaggle's Flickr8k and Flickr30k, whose tables each have a folder of photos beside them.
_KAGGLE = {"captions.txt": "Images", "results.csv": "flickr30k_images"}
_SAVED_SPLITS = "dataset_dict.json"  # what `save_to_disk` writes for a `DatasetDict`
_SAVED_ROWS = ("state.json", "dataset_info.json")  # what it writes for a `Dataset`

_FOR_ROWS = "--images --annotations --image-column --caption-column --where --one-caption-per-line"
_FOR_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "--encoding --header --no-quoting"),
    ".xlsx": "--header --sheet",
    ".jsonl": "--encoding",
    ".json": "--encoding --rows",
}


class Layout(Enum):
    """Each one's value is the flags that bear on it."""

    SHARDS = "--image-column --caption-column --encoding"
    DATASET = f"{_FOR_ROWS} --split --dataset-config"  # on the Hub, a local copy, or from `save_to_disk`
    FLICKR8K = "--split --where"
    TABLES = _FOR_ROWS  # a file, or a folder that is read through its own
    PHOTOS = "--encoding --where --one-caption-per-line"  # with a `.txt` beside each, if it has captions

    @classmethod
    def of(cls, name: str | Path) -> "Layout":
        path = Path(name)
        shards = shards_in(name)
        if not path.is_dir():
            is_file = path.is_file() or is_table(path) or path.suffix.lower() == ".json"
            if shards:
                return cls.SHARDS
            return cls.TABLES if is_file else cls.DATASET
        if Flickr8k.is_at(path):
            return cls.FLICKR8K
        if is_saved_dataset(path):
            return cls.DATASET
        if tables_in(path):
            return cls.TABLES
        if shards and not any(is_photo(file) for file in path.iterdir()):  # Photos may have any other tar beside them.
            return cls.SHARDS
        first = min(path.rglob("*.parquet"), default=None)
        # img2dataset's Parquet files only log the download, unless it was told to put the photos in them.
        is_log = first and any(path.glob("*_stats.json")) and set(read_schema(first).names).isdisjoint(PHOTO_BYTES)
        return cls.DATASET if first and not is_log else cls.PHOTOS

    def flags(self, name: str | Path) -> set[str]:
        if self is Layout.DATASET and is_saved_dataset(Path(name)):
            flags = set(_FOR_ROWS.split())
            if Path(name, _SAVED_SPLITS).is_file():
                flags.add("--split")
            return flags
        flags = set(self.value.split())
        if self is Layout.TABLES:
            for table in tables_in(Path(name)):
                flags.update(_FOR_SUFFIX.get(table.suffix.lower(), "").split())
        return flags


def is_saved_dataset(path: Path) -> bool:
    """Whether `datasets` wrote it with `save_to_disk`."""
    return (path / _SAVED_SPLITS).is_file() or all((path / name).is_file() for name in _SAVED_ROWS)


def tables_in(path: Path) -> list[Path]:
    """A file itself, a folder's own table, or else those of its splits' folders."""
    if not path.is_dir():
        return [path]
    kaggle = [name for name, photos in _KAGGLE.items() if (path / photos).is_dir()]
    if tables := [path / name for name in (*_METADATA, *kaggle) if (path / name).is_file()]:
        return tables[:1]
    by_folder: dict[Path, Path] = {}
    for name in _METADATA:
        for table in path.glob(f"[!.]*/{name}"):
            by_folder.setdefault(table.parent, table)
    return sorted(by_folder.values())


def photo_folder(file: Path) -> Path:
    """A file's own folder, unless it is COCO's `annotations/captions_val2017.json` or one of Kaggle's."""
    coco = file.absolute().parent.parent / file.stem.rpartition("_")[2]
    if file.suffix.lower() == ".json" and coco.is_dir():
        return coco
    kaggle = file.parent / _KAGGLE.get(file.name, "")
    return kaggle if kaggle.is_dir() else file.parent
