"""SugarCrepe (Hsieh et al., 2023): a caption of a COCO val2017 photo, and the same with one false change."""

from pathlib import Path

import pandas as pd

from vqar_reward.data.documents import load_json
from vqar_reward.errors import InputError

LISTS = {
    "add_att": "A false attribute is added.",
    "add_obj": "An absent object is added.",
    "replace_att": "An attribute is replaced.",
    "replace_obj": "An object is replaced.",
    "replace_rel": "A relation is replaced.",
    "swap_att": "Two attributes change places.",
    "swap_obj": "Two objects change places.",
}
_FIELDS = "filename", "caption", "negative_caption"


def load_sugarcrepe(folder: Path, images: Path) -> pd.DataFrame:
    """The columns `kind` (a key of `LISTS`), `image`, `better` and `worse`, from the lists that `folder` holds."""
    rows = []
    for kind in LISTS:
        path = folder / f"{kind}.json"
        if not path.is_file():
            continue
        entries = load_json(path, None)
        if not (isinstance(entries, dict) and all(map(_is_entry, entries.values()))):
            raise InputError(f"{path} is not SugarCrepe's. It must map each number to {', '.join(_FIELDS)}, as text.")
        for entry in entries.values():
            rows.append((kind, str(images / entry["filename"]), entry["caption"], entry["negative_caption"]))
    return pd.DataFrame(rows, columns=["kind", "image", "better", "worse"])


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(field), str) for field in _FIELDS)
