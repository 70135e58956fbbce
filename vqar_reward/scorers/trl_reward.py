"""The reward in the form that TRL's trainers call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vqar_reward.errors import InputError
from vqar_reward.text.chat import completion_text


class TRLReward:
    """Not an `nn.Module`: TRL takes those for text classifiers and never shows them the photo."""

    def __init__(self, name: str, logits_of: Callable[[list[Any], list[str]], np.ndarray]) -> None:
        self.__name__ = name  # TRL logs it as rewards/<name>/mean.
        self._logits_of = logits_of
        self.accounts: Callable[[list[Any], list[str]], list] | None = None  # A tally's tells what each word earned.

    def __call__(
        self,
        prompts: Any = None,
        completions: Sequence[Any] = (),
        image: Sequence[Any] | None = None,
        images: Sequence[Any] | None = None,
        **_: Any,
    ) -> list[float]:
        cells = images if image is None else image
        if cells is None:
            raise InputError("The VQAR reward needs the photos. Give the dataset an `image` or `images` column.")
        return self._logits_of(list(map(_one_photo, cells)), list(map(completion_text, completions))).tolist()


def _one_photo(cell: Any) -> Any:
    if not isinstance(cell, list | tuple):
        return cell
    if len(cell) != 1:
        raise InputError(f"A row holds {len(cell)} images, and a caption describes one. Keep one image in each row.")
    return cell[0]
