"""The public sets: where each lies in the data folder, how it is read, and by which protocol it is scored."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from vqar_reward.apps.benchmarking import trials
from vqar_reward.data import pascal50s, sugarcrepe
from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.labelled_claims import load_claims
from vqar_reward.data.ratings import load_ratings
from vqar_reward.data.splits import split_of
from vqar_reward.data.statements import load_statements
from vqar_reward.data.studies import load_studies

FLICKR8K_PHOTOS = "flickr8k/Flicker8k_Dataset"
COCO_PHOTOS = "coco/val2017"
# COCO's releases of 2014 and 2017 divide the same photos differently, and name them differently.
_COCO_NAMES = (
    "val2017/{}.jpg",
    "val2014/COCO_val2014_{}.jpg",
    "train2017/{}.jpg",
    "train2014/COCO_train2014_{}.jpg",
)
_COCO_ID = re.compile(r"(?:COCO_[a-z]+2014_)?(\d{12})\.jpg")


class PublicSet(NamedTuple):
    title: str
    about: str  # what it holds, and who labelled it
    places: Mapping[str, str]  # in the data folder, patterns for its file, each with the folder of its photos
    read: Callable[[Path, Path], pd.DataFrame]  # from that file and that folder, rows with an `image` each
    protocol: trials.Protocol

    @property
    def usual_place(self) -> str:
        return next(iter(self.places))

    def find(self, data: Path) -> tuple[Path, Path] | None:
        """Its file and the folder of its photos, by the first pattern that matches."""
        for pattern, photos in self.places.items():
            if files := sorted(data.glob(pattern)):
                return files[0], data / photos
        return None


def _in_flickr8k(name: str) -> dict[str, str]:
    return dict.fromkeys((f"flickr8k/Flickr8k_text/{name}", f"flickr8k/{name}"), FLICKR8K_PHOTOS)


def _crowd(_: Path, photos: Path) -> pd.DataFrame:
    return load_ratings(photos.parent)


def _experts(_: Path, photos: Path) -> pd.DataFrame:
    return Flickr8k(photos.parent).expert_grades()


def _pascal50s(_: Path, folder: Path) -> pd.DataFrame:
    return pascal50s.load_pascal50s(folder)


def _grades(file: Path, photos: Path) -> pd.DataFrame:
    rows = load_studies(file, photos)
    return rows.assign(image=rows.image.map(_in_any_coco_release))


def _in_any_coco_release(image: str) -> str:
    path = Path(image)
    coco_id = _COCO_ID.fullmatch(path.name)
    if path.is_file() or not coco_id:
        return image
    copies = (path.parents[1] / name.format(coco_id[1]) for name in _COCO_NAMES)
    return str(next((copy for copy in copies if copy.is_file()), path))


def _sugarcrepe(file: Path, photos: Path) -> pd.DataFrame:
    return sugarcrepe.load_sugarcrepe(file.parent, photos)


def _snli(file: Path, photos: Path) -> pd.DataFrame:
    rows = []
    for statements in load_statements(file, photos, ("dev", "validation", "test")):
        for true, false in product(statements.true, statements.false):
            rows.append((statements.photo.name, true, false))
    return pd.DataFrame(rows, columns=["image", "better", "worse"])


def _generated(file: Path, _: Path) -> pd.DataFrame:
    """The other splits are for training."""
    rows = load_studies(file, file.parent)
    return rows[rows.image.map(split_of) == "test"]


def _generated_side_by_side(file: Path, photos: Path) -> pd.DataFrame:
    rows = _generated(file, photos)
    return rows[rows.groupby(["set", "image"]).rating.transform("nunique") > 1]


def _claims(file: Path, photos: Path) -> pd.DataFrame:
    captions = load_claims(file, photos, ["test"], need_photos=False)
    rows = [(labelled.photo.name, labelled.caption, labelled) for labelled in captions]
    return pd.DataFrame(rows, columns=["image", "caption", "labelled"])


_COMPOSITE = "Captions by a person and by two machines of 2015, which people graded from 1 to 5 (Aditya et al., 2015)."
SETS = {
    "flickr8k-crowd": PublicSet(
        "Flickr8k's crowd",
        "Captions that were retrieved for a photo, with people's yes or no (Hodosh, Young and Hockenmaier, 2013).",
        _in_flickr8k("CrowdFlowerAnnotations.txt"),
        _crowd,
        trials.on_votes,
    ),
    "flickr8k-experts": PublicSet(
        "Flickr8k's experts",
        "Such captions, which three experts graded from 1 to 4. A photo's own captions are left out.",
        _in_flickr8k("ExpertAnnotations.txt"),
        _experts,
        trials.on_expert_grades,
    ),
    "composite-flickr8k": PublicSet(
        "Composite, on Flickr8k",
        _COMPOSITE,
        {"flickr8k_labels/composite.jsonl": FLICKR8K_PHOTOS},
        load_studies,
        trials.on_grades,
    ),
    "composite-coco": PublicSet(
        "Composite, on COCO", _COMPOSITE, {"coco_labels/composite.jsonl": COCO_PHOTOS}, _grades, trials.on_grades
    ),
    "nebula": PublicSet(
        "Nebula",
        "Captions by recent captioners, which people graded (Matsuda et al., 2024).",
        {"nebula/nebula_test.csv": "nebula/images", "coco_labels/nebula.jsonl": COCO_PHOTOS},
        _grades,
        trials.on_grades,
    ),
    "polaris": PublicSet(
        "Polaris",
        "Captions by recent captioners, which people graded (Wada et al., 2024).",
        {"polaris/polaris_test.csv": "polaris/images"},
        load_studies,
        trials.on_grades,
    ),
    "generated": PublicSet(
        "Generated captions",
        "Captions that machines wrote, which people rated in several studies, each on a scale of its own.",
        {"rated_generated/ratings.jsonl": "rated_generated"},
        _generated,
        trials.on_several_scales,
    ),
    "generated-order": PublicSet(
        "Generated captions of one photo",
        "Those of them that the same study rated differently for one photo. Scorers order them as they rerank.",
        {"rated_generated/ratings.jsonl": "rated_generated"},
        _generated_side_by_side,
        trials.on_order,
    ),
    "pascal50s": PublicSet(
        "Pascal-50S",
        "Which of two captions people preferred (Vedantam, Zitnick and Parikh, 2015).",
        {f"pascal50s/{pattern}": "pascal50s" for pattern in pascal50s.FILES},
        _pascal50s,
        partial(trials.on_lists, lists={kind: f"Between {text}." for kind, text in pascal50s.LISTS.items()}),
    ),
    "snli": PublicSet(
        "SNLI",
        "Sentences that people wrote to be true or false of a photo's caption (Bowman et al., 2015).",
        {"flickr8k_labels/snli.jsonl": FLICKR8K_PHOTOS},
        _snli,
        trials.on_statements,
    ),
    "sugarcrepe": PublicSet(
        "SugarCrepe",
        "A caption beside the same with one false change, made by a model and checked by people (Hsieh et al., 2023).",
        {
            f"{folder}/{kind}.json": COCO_PHOTOS
            for folder in ("sugar-crepe/data", "[sS]ugar*/data", "[sS]ugar*")
            for kind in sugarcrepe.LISTS
        },
        _sugarcrepe,
        partial(trials.on_lists, lists=sugarcrepe.LISTS),
    ),
    "claims": PublicSet(
        "Labelled claims",
        "What captioners said about photos of the test split, claim by claim.",
        {"coco_labels/claims.jsonl": COCO_PHOTOS},
        _claims,
        trials.on_claims,
    ),
}
