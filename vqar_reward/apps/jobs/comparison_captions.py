"""The captions that `compare` has captioners write, of the photos that none of them trained on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vqar_reward.apps.jobs.coverage import SHOWN_FAILURES, Coverage, Part
from vqar_reward.apps.jobs.photo_files import file_of
from vqar_reward.captioning.greedy import Decoding, caption_photos
from vqar_reward.captioning.tuning import tuning_of
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import photo_position
from vqar_reward.data.writing import reserve_table, write_rows
from vqar_reward.errors import InputError
from vqar_reward.files import whole_output

logger = logging.getLogger(__name__)


def is_captioner_folder(name: str) -> bool:
    is_model = Path(name, "config.json").is_file() and Path(name, "tokenizer_config.json").is_file()
    return is_model or Path(name, "adapter_config.json").is_file()


class Captioning:
    """The captioners, the photos and the outputs are checked at once, before any model is loaded."""

    def __init__(
        self, captioners: Sequence[str], source: Source, output: Path, max_photos: int | None, max_failed: float
    ) -> None:
        for name in captioners:
            if Path(name).exists() and not is_captioner_folder(name):
                raise InputError(
                    f"{name} holds no captioner. Name a finished run, or its best/ or a checkpoint. "
                    "To compare files of captions, leave out --photos."
                )
        self._output = output
        self.files = {
            name: output / "captions" / f"{number}-{Path(name).resolve().name}.jsonl"
            for number, name in enumerate(captioners, 1)
        }
        for path in self.files.values():
            reserve_table(path, [source])
        self._tunings = {name: tuning_of(name) for name in captioners}
        self.photos, self.trained_photos = self._unseen(source, max_photos, max_failed)
        self.decodings: dict[str, Decoding] = {}

    def write(self, **options: Any) -> None:
        """A file for each captioner, which `compare` and `rate` take as it is. `options` go to `caption_photos`."""
        images = [file_of(photo, self._output) for photo in self.photos]
        for name, decoding, rows in caption_photos(self._tunings, self.photos, **options):
            table = [{"image": image, **row} for image, row in zip(images, rows, strict=True)]
            with whole_output(self.files[name]) as draft:
                write_rows(draft, table.copy, {})
            self.decodings[name] = decoding
            logger.info("Wrote the captions of %s to %s", name, self.files[name])

    def _unseen(self, source: Source, max_photos: int | None, max_failed: float) -> tuple[list[Photo], int]:
        """One copy of each photo to caption, and how many were passed over because a run trained on them."""
        trained_on = {key for tuning in self._tunings.values() if tuning for key in tuning.photos}
        photos = sorted((example.photo for example in load_photo_set(source)), key=_place)
        unseen: dict[str, Photo] = {}
        seen = set()
        errors = []
        for photo in tqdm(photos, "Checking photos", delay=2):
            try:
                if photo.key in trained_on:
                    seen.add(photo.key)
                else:
                    photo.open()  # A file that is cut short fails only when it is decoded.
                    unseen.setdefault(photo.key, photo)
            except InputError as error:
                errors.append(error)
            if len(unseen) == max_photos:
                break
        for failure in errors[:SHOWN_FAILURES]:
            logger.warning("%s", failure)
        if not (unseen or seen):
            raise InputError(f"No photo of {source} can be read. For a table, --images names the photos' folder.")
        if not unseen:
            raise InputError(f"The runs trained on all {len(seen):,} photos of {source}. Pass others as --photos.")
        Coverage([Part(str(source), len(unseen) + len(errors), len(errors))], max_failed).conclude()
        return list(unseen.values()), len(seen)


def _place(photo: Photo) -> float:
    """A fixed random order, so that the first few are a fair sample."""
    return photo_position(photo.name)
