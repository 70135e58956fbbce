"""Captions whose claims are labelled, by people or by a large model. There is one format, whoever labelled them."""

import logging
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vqar_reward.claims.splitting import Claim
from vqar_reward.data.images import Photo
from vqar_reward.data.locating import PhotoFinder
from vqar_reward.data.splits import SPLITS, split_of
from vqar_reward.data.tables import Row, read_rows
from vqar_reward.errors import InputError
from vqar_reward.text.sentences import Span
from vqar_reward.text.words import checked

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # The second added `phrases`. A row need not give its version.
LABELS = ("true", "false", "vague", "repeat", "unsure")


class Labelled(NamedTuple):
    claim: Claim
    label: str
    phrases: tuple[Span, ...] = ()  # each run of false words, by its place in the caption

    @property
    def phrase(self) -> Span | None:
        """The longest of them."""
        return max(self.phrases, key=lambda span: span[1] - span[0], default=None)


class LabelledCaption(NamedTuple):
    photo: Photo
    caption: str
    claims: list[Labelled]
    source: str  # who wrote the caption
    split: str
    labeller: str  # "people" or "model". A file that does not say is not credited to people.


def load_claims(
    path: str | Path, images: str | Path | None = None, splits: Collection[str] = SPLITS, need_photos: bool = True
) -> list[LabelledCaption]:
    """Photos are named relative to `images`, or to the file. A row with no `split` gets that of its photo's name."""
    path = Path(path)
    captions = []
    finder = PhotoFinder(Path(images or path.parent), cache(logger.warning), is_named=bool(images))
    if path.suffix.lower() != ".jsonl":
        raise InputError(f"Labelled claims are JSON Lines, with a caption on each line. {path} must end in .jsonl.")
    for number, row in read_rows(path):
        try:
            captions.append(_caption(row, finder))
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
    if not (chosen := [caption for caption in captions if caption.split in splits and caption.claims]):
        raise InputError(f"{path} has no labelled claim in the split {' or '.join(splits)}. Label more photos.")
    for photo in {caption.photo.name: caption.photo for caption in chosen}.values():
        if need_photos and not Path(photo.name).exists():
            raise InputError(f"{path} names {photo.name}, which does not exist. Pass its folder as --claim-images.")
    return chosen


def claims_row(image: str, caption: str, claims: Iterable[Labelled], labeller: str) -> Row:
    cells = list(map(_cell, claims))
    return {"format_version": FORMAT_VERSION, "image": image, "caption": caption, "claims": cells, "labeller": labeller}


def is_marked(span: Span, marks: Iterable[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in marks)


def _cell(labelled: Labelled) -> Row:
    cell: Row = {"start": labelled.claim.start, "end": labelled.claim.end, "label": labelled.label}
    if labelled.phrase:
        cell["phrase"] = list(labelled.phrase)
    if len(labelled.phrases) > 1:
        cell["phrases"] = list(map(list, labelled.phrases))
    return cell


def _caption(row: Row, finder: PhotoFinder) -> LabelledCaption:
    for key, kind in {"image": str, "caption": str, "claims": list}.items():
        if not isinstance(row.get(key), kind):
            raise InputError(f"it needs `{key}`, as a {'list' if kind is list else 'string'}.")
    if row.get("format_version", FORMAT_VERSION) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"it has format version {row['format_version']}. Upgrade vqar-reward to read it.")
    image, _ = finder.locate(row["image"])
    if not isinstance(image, Path):
        raise InputError("`image` must name a photo's file.")
    split = row.get("split") or split_of(image.name)
    labeller = row.get("labeller") or "model"
    if split not in SPLITS:
        raise InputError(f"the split is {split!r}. Use one of {', '.join(SPLITS)}.")
    if labeller not in ("people", "model"):
        raise InputError(f"the labeller is {labeller!r}. Use people or model.")
    claims = [_claim(claim, checked(row["caption"])) for claim in row["claims"]]
    claims.sort(key=lambda labelled: labelled.claim.start)
    source = str(row.get("source") or "")
    return LabelledCaption(Photo(image), row["caption"], claims, source, split, labeller)


def _claim(claim: Any, caption: str) -> Labelled:
    if not isinstance(claim, dict):
        raise InputError("each claim must be an object with `start`, `end` and `label`.")
    label = str(claim.get("label")).strip().lower()  # JSON's own true and false will do.
    if label not in LABELS:
        raise InputError(f"a label is {claim.get('label')!r}. Use one of {', '.join(LABELS)}.")
    start, end = _span([claim.get("start"), claim.get("end")], 0, len(caption), "claim", "caption")
    phrases = _phrases(claim, start, end)
    return Labelled(Claim(caption[start:end], start, end), label, phrases if label == "false" else ())


def _phrases(claim: Row, start: int, end: int) -> tuple[Span, ...]:
    """A claim may have `phrase`, `phrases` or both. Where both disagree, someone has edited only one."""
    listed = claim.get("phrases") or []
    if not (isinstance(listed, list) and all(isinstance(edges, list) for edges in listed)):
        raise InputError(f"`phrases` is {listed!r}. Give a list of places, such as [[2, 5], [12, 15]].")
    phrases = tuple(sorted(_span(edges, start, end, "phrase", "claim") for edges in listed))
    if claim.get("phrase") is None:
        return phrases
    phrase = _span(claim["phrase"], start, end, "phrase", "claim")
    if phrases and phrase not in phrases:
        raise InputError(f"`phrase` is {claim['phrase']}, which is not among `phrases`. Add it there, or remove it.")
    return phrases or (phrase,)


def _span(edges: Any, least: int, most: int, name: str, within: str) -> Span:
    is_pair = isinstance(edges, list) and len(edges) == 2 and all(map(_is_whole, edges))
    if not (is_pair and least <= edges[0] < edges[1] <= most):
        raise InputError(
            f"a {name} lies at {edges}, and its {within} from {least} to {most}. Count from the caption's start."
        )
    return int(edges[0]), int(edges[1])


def _is_whole(number: Any) -> bool:
    return isinstance(number, int) or (isinstance(number, float) and number.is_integer())  # pandas writes 12.0.
