"""Figures about captions that no reward takes part in: from people's object labels, their captions, and length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vqar_reward.data.objects import load_objects
from vqar_reward.data.photo_sets import Example, load_photo_set
from vqar_reward.data.sources import Source, SourceLike
from vqar_reward.errors import InputError
from vqar_reward.report.document import Term
from vqar_reward.text.chair import Objects, find_objects
from vqar_reward.text.cider import cider
from vqar_reward.text.words import words

# Saying less is the easy way to err less, so recall and length go wherever a hallucination rate does.
TERMS = {
    "chair_s": Term("CHAIR-s", "The share of captions that name an object which the photo lacks."),
    "chair_i": Term("CHAIR-i", "The share of named objects that the photo lacks."),
    "object_recall": Term("Object recall", "The share of the photos' objects that are named."),
    "cider": Term("CIDEr", "Agreement with people's captions of the same photos."),
    "words": Term("Words", "The mean length of a caption."),
}
WITHOUT_REFERENCES = (
    "There are no reference captions, so only labelled objects count as present. The published CHAIR also counts "
    "those that references name, and is lower."
)


class Annotations:
    """What people said of some photos, which are known by their file names.

    Args:
        instances: A COCO instances file.
        references: Each photo's reference captions.
    """

    def __init__(self, instances: str | Path | None = None, references: Mapping[str, Sequence[str]] | None = None):
        self._instances = instances
        self._references = references
        self._labels, self._categories = load_objects(instances) if instances else ({}, {})

    @classmethod
    def load(cls, instances: str | Path | None, references: SourceLike | None) -> "Annotations":
        if references is None:
            return cls(instances)
        # Some of COCO's captions hold a line break.
        examples = load_photo_set(replace(Source.of(references), one_caption_per_file=True))
        return cls(instances, _by_file_name(list(examples)))

    @property
    def notices(self) -> list[str]:
        return [WITHOUT_REFERENCES] if self._instances and self._references is None else []

    def check(self, photos: Sequence[str]) -> None:
        """Raise unless all that was given covers these photos."""
        names = {Path(photo).name for photo in photos}
        if self._instances and (missing := names.difference(self._labels)):
            raise InputError(
                f"{self._instances} does not list the photo {min(missing)}. Pass the instances of these photos."
            )
        if self._references is not None and (missing := {name for name in names if not self._references.get(name)}):
            raise InputError(f"The references have no caption of {min(missing)}. Pass the captions of these photos.")

    def objects(self, photos: Sequence[str], captions: Sequence[str]) -> list[Objects]:
        """For each caption, or an empty list with no instances."""
        self.check(photos)
        names = [Path(photo).name for photo in photos]
        if not self._instances:
            return []
        references = self._references or {}
        return [
            find_objects(caption, self._labels[name], self._categories, references.get(name, ()))
            for name, caption in zip(names, captions, strict=True)
        ]

    def measure(self, photos: Sequence[str], captions: Sequence[str]) -> dict[str, np.ndarray]:
        """For each of `TERMS` that can be had, every caption's part and whole, (captions, 2). See `ratio`."""
        counts: dict[str, list[tuple[float, float]]] = {}
        if by_caption := self.objects(photos, captions):
            counts["chair_s"] = [(bool(objects.absent), 1) for objects in by_caption]
            counts["chair_i"] = [(len(objects.absent), len(objects.named)) for objects in by_caption]
            counts["object_recall"] = [(len(objects.recalled), len(objects.present)) for objects in by_caption]
        if self._references is not None:
            names = [Path(photo).name for photo in photos]
            scores = cider(captions, [self._references[name] for name in names], names)
            # With one photo no word is rarer than another, and every caption would get zero.
            counts["cider"] = [(score if len(set(names)) > 1 else math.nan, 1) for score in scores]
        counts["words"] = [(len(words(caption)), 1) for caption in captions]
        return {name: np.array(rows, dtype=float) for name, rows in counts.items()}


def _by_file_name(examples: Sequence[Example]) -> dict[str, list[str]]:
    references = {Path(example.photo.name).name: example.captions for example in examples}
    if len(references) < len(examples):
        raise InputError("Two photos with reference captions share a file name. Give each a name of its own.")
    return references
