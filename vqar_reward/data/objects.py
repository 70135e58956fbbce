"""The objects in each photo, from a COCO instances file."""

import json
from pathlib import Path

from vqar_reward.errors import InputError


def load_objects(path: str | Path) -> tuple[dict[str, set[str]], dict[str, str]]:
    """The categories in each photo, by its file name, and every category with its supercategory."""
    try:
        document = json.loads(Path(path).read_bytes())
        categories = {category["id"]: category["name"].strip().lower() for category in document["categories"]}
        parents = {}
        for category in document["categories"]:
            parent = category.get("supercategory") or category["name"]
            parents[categories[category["id"]]] = parent.strip().lower()
        names = {image["id"]: Path(image["file_name"]).name for image in document["images"]}
        objects: dict[str, set[str]] = {name: set() for name in names.values()}
        for annotation in document["annotations"]:
            objects[names[annotation["image_id"]]].add(categories[annotation["category_id"]])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a COCO instances file ({type(error).__name__}: {error}). "
            "It needs `images`, `categories` and `annotations` with `category_id`."
        ) from None
    return objects, parents
