"""Pascal-50S (Vedantam, Zitnick and Parikh, 2015): which of two captions people preferred."""

import json
from pathlib import Path

import pandas as pd

from vqar_reward.errors import InputError

LISTS = {
    "HC": "two correct human captions",
    "HI": "a correct human caption and one of another photo",
    "HM": "a human's caption and a machine's",
    "MM": "two machines' captions",
}


def load_pascal50s(folder: str | Path) -> pd.DataFrame:
    """The columns `kind` (a key of `LISTS`), `image`, `better` and `worse`."""
    path = Path(folder) / "pascal_50s.json"
    if not path.is_file():
        raise InputError(f"{path} is missing. Pass the folder that holds pascal_50s.json and its images.")
    try:
        lists = json.loads(path.read_bytes())
        rows = [
            (kind, str(path.parent / row["image"]), row["captions"][row["label"]], row["captions"][1 - row["label"]])
            for kind in LISTS
            for row in lists[kind]
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is not Pascal-50S ({type(error).__name__}: {error}). It needs the lists {', '.join(LISTS)}, "
            "whose rows have `image`, two `captions` and a `label` of 0 or 1."
        ) from None
    return pd.DataFrame(rows, columns=["kind", "image", "better", "worse"])
