"""Flickr8k as its authors publish it (Hodosh, Young and Hockenmaier, 2013)."""

from functools import cached_property
from pathlib import Path

import pandas as pd

from vqar_reward.data.splits import photo_position
from vqar_reward.errors import InputError

TUNING_PHOTOS = 300  # kept out of training to choose settings on, so that the publisher's dev and test stay unseen
_TEXT = "Flickr8k_text"
_PHOTOS = "Flicker8k_Dataset"  # It is misspelt in the download.
_CAPTIONS = "Flickr8k.token.txt"


class Flickr8k:
    """A folder that holds `Flicker8k_Dataset/`, and the text files beside it or in `Flickr8k_text/`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.photos = root / _PHOTOS
        self._texts = root if (root / _CAPTIONS).is_file() and not (root / _TEXT).is_dir() else root / _TEXT

    @staticmethod
    def is_at(root: Path) -> bool:
        return (root / _TEXT).is_dir() or ((root / _CAPTIONS).is_file() and (root / _PHOTOS).is_dir())

    @cached_property
    def captions(self) -> dict[str, str]:
        """Caption text by its id, `<photo>#<number>`."""
        return {key: text for key, text in self._rows(_CAPTIONS, 2)}  # noqa: C416

    def split(self, name: str) -> dict[Path, list[str]]:
        """Each photo of a split with its captions.

        `dev` and `test` are the publisher's. Its training photos are divided into `tune`, 300 photos to choose
        settings on, and `train`, the rest.
        """
        if name not in ("train", "tune", "dev", "test"):
            raise InputError(f"Flickr8k has the splits train, tune, dev and test, not '{name}'.")
        listed = "train" if name == "tune" else name
        names = sorted((row[0] for row in self._rows(f"Flickr_8k.{listed}Images.txt", 1)), key=photo_position)
        if listed == "train":
            kept_out = min(TUNING_PHOTOS, len(names) // 10)
            names = names[:kept_out] if name == "tune" else names[kept_out:]
        by_photo: dict[str, list[str]] = {photo: [] for photo in names}
        for key, text in self.captions.items():
            photo = key.partition("#")[0]
            if photo in by_photo:
                by_photo[photo].append(text)
        return {self.photos / photo: texts for photo, texts in by_photo.items()}

    def crowd_votes(self) -> list[tuple[Path, str, str, str]]:
        """Photo, caption, and the counts of yes and no as they are written."""
        rows = self._rows("CrowdFlowerAnnotations.txt", 5)
        return [(self.photos / photo, self._caption(key), yes, no) for photo, key, _, yes, no in rows]

    def expert_grades(self) -> pd.DataFrame:
        """`image`, `caption` and three `grades` from 1 to 4, without the photo's own captions."""
        own_captions = {(key.partition("#")[0], text) for key, text in self.captions.items()}
        rows = [
            (str(self.photos / photo), self._caption(key), [int(grade) for grade in grades])
            for photo, key, *grades in self._rows("ExpertAnnotations.txt", 5)
            if (photo, self._caption(key)) not in own_captions
        ]
        return pd.DataFrame(rows, columns=["image", "caption", "grades"])

    def _caption(self, key: str) -> str:
        if key not in self.captions:
            raise InputError(f"Caption {key} is rated but is not in Flickr8k.token.txt. Download {_TEXT} again.")
        return self.captions[key]

    def _rows(self, name: str, width: int) -> list[list[str]]:
        path = self._texts / name
        if not path.is_file():
            raise InputError(f"{path} is missing. Unzip all of Flickr8k_text.zip into {path.parent}.")
        rows = []
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), start=1):
            if line.strip():
                rows.append(line.strip(" ").split("\t"))
                if len(rows[-1]) != width:
                    raise InputError(f"{path}, line {number}: expected {width} tab-separated fields.")
        return rows
