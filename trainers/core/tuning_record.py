"""Keeps what a run tunes on, and saves it with every copy of the captioner."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import Trainer

from vqar_reward.captioning.prompts import recorded_prompt
from vqar_reward.captioning.tuning import Tuning
from vqar_reward.data.photo_sets import PhotoSet
from vqar_trainers.core.trainer import CaptionerTrainer

_KEY_COLUMN = "photo_key"


def record_tuning(trainer: Trainer, tuning: Tuning, photos: PhotoSet) -> None:
    """Make `trainer.save_model` write `tuning`, with the prompt and the photos that training has met so far.

    A loader hashes each photo as it decodes it, so no run waits for a pass over its dataset.
    """
    met = set(tuning.photos)
    get_batch_samples = trainer.get_batch_samples
    save_model = trainer.save_model
    if not isinstance(trainer, CaptionerTrainer):
        _add_keys(trainer.train_dataset, photos)

    def noting_photos(*args: Any, **kwargs: Any) -> tuple[list, Any]:
        batches, items = get_batch_samples(*args, **kwargs)
        met.update(gather_object([key for batch in batches for key in _keys(batch)]))
        return batches, items

    def with_record(output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        save_model(output_dir, *args, **kwargs)
        if trainer.args.should_save:
            so_far = replace(tuning, photos=frozenset(met), prompt=_prompt(trainer))
            so_far.save(Path(output_dir or trainer.args.output_dir))

    trainer.get_batch_samples = noting_photos
    trainer.save_model = with_record


def _add_keys(dataset: Any, photos: PhotoSet) -> None:
    """TRL's trainers get bare pictures, from a dataset whose `image` column holds places in `photos`."""
    read = dataset.format["format_kwargs"]["transform"]

    def read_with_keys(rows: dict[str, list[int]]) -> dict[str, list[Any]]:
        return read(rows) | {_KEY_COLUMN: [photos[index].photo.key for index in rows["image"]]}

    dataset.set_transform(read_with_keys)


def _keys(batch: Any) -> Iterator[str]:
    """A batch is TRL's rows, a rollout with its photos, or the supervised trainer's `PhotoBatch`."""
    if isinstance(batch, list):
        return (row[_KEY_COLUMN] for row in batch)
    photos = batch["photos"] if "rollout" in batch else batch["batch"].photos
    return (photo.key.partition("/")[0] for photo in photos)  # without the mark of a photo that was decoded small


def _prompt(trainer: Trainer) -> str | None:
    """A resumed run takes it from its checkpoint, so it is known only once training has begun."""
    if isinstance(trainer, CaptionerTrainer):
        return trainer.captioner.prompt
    return recorded_prompt(trainer.processing_class)
