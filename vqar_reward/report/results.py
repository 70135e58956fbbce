"""Results as JSON, with the versions that made them."""

import json
import math
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from vqar_reward.stats.intervals import Interval


def versions() -> dict[str, str]:
    """The libraries that a score depends on."""
    return {name: version(name) for name in ("vqar-reward", "torch", "transformers", "pillow")}


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN becomes null, and an interval an object."""

    def plain(item: Any) -> Any:
        if isinstance(item, Interval):
            return plain(item._asdict())
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [plain(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent) + "\n"


def as_interval(stored: Mapping[str, float | None]) -> Interval:
    """Back from what `to_json` made of it."""
    return Interval(**{name: math.nan if value is None else value for name, value in stored.items()})
