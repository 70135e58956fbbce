"""CHAIR (Rohrbach et al., 2018): how many of the objects that captions name are not in their photos."""

import math
from collections.abc import Collection, Mapping, Sequence

from vqar_reward.text.words import words

# Other words for COCO's categories. The list is this project's own, so figures differ a little from published CHAIR.
_SYNONYMS = {
    "person": "people man men woman women boy girl child children kid baby guy lady player rider skier surfer",
    "bicycle": "bike",
    "car": "taxi van",
    "motorcycle": "motorbike scooter",
    "airplane": "plane jet aircraft",
    "boat": "ship canoe kayak sailboat",
    "fire hydrant": "hydrant",
    "bird": "duck pigeon seagull parrot",
    "cat": "kitten",
    "dog": "puppy",
    "horse": "pony",
    "sheep": "lamb",
    "cow": "cattle bull calf",
    "handbag": "purse",
    "suitcase": "luggage",
    "sports ball": "ball",
    "tennis racket": "racket racquet",
    "cup": "mug",
    "knife": "knives",
    "donut": "doughnut",
    "couch": "sofa",
    "dining table": "table",
    "tv": "television",
    "cell phone": "phone cellphone",
    "oven": "stove",
    "refrigerator": "fridge",
}


def chair(captions: Sequence[str], objects: Sequence[Collection[str]], categories: Collection[str]) -> float:
    """CHAIR-i: of the categories that each caption names, the share that its photo lacks. NaN if none is named."""
    phrases = {
        tuple(words(form)): category
        for category in categories
        for name in (category, *_SYNONYMS.get(category, "").split())
        for form in (name, f"{name}s", f"{name}es", f"{name[:-1]}ies")
    }
    absent = [
        category not in present
        for caption, present in zip(captions, objects, strict=True)
        for category in _named(words(caption), phrases)
    ]
    return sum(absent) / len(absent) if absent else math.nan


def _named(text: list[str], phrases: Mapping[tuple[str, ...], str]) -> set[str]:
    """The longest phrase wins, so a hot dog is no dog."""
    found, at, longest = set(), 0, max(map(len, phrases), default=1)
    while at < len(text):
        size = next((size for size in range(longest, 1, -1) if tuple(text[at : at + size]) in phrases), 1)
        found.add(phrases.get(tuple(text[at : at + size]), ""))
        at += size
    return found - {""}
