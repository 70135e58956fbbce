"""The reward in the form that TRL's trainers call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vqar_reward.errors import InputError
from vqar_reward.text.chat import completion_text
from vqar_reward.text.sentences import whole_sentences

# This project's trainers also pass each photo undecoded, under which its cached features are found.
_PHOTO_COLUMNS = "image_source", "image", "images"


class TRLReward:
    """Not an `nn.Module`: TRL takes those for text classifiers and never shows them the photo."""

    def __init__(
        self,
        name: str,
        rewards_of: Callable[[list[Any], list[str]], np.ndarray],
        token_limit: int | None = None,
    ) -> None:
        self.__name__ = name  # TRL logs it as rewards/<name>/mean.
        self._rewards_of = rewards_of
        self._token_limit = token_limit

    def __call__(
        self,
        prompts: Any = None,
        completions: Sequence[Any] | None = None,
        image: Sequence[Any] | None = None,
        images: Sequence[Any] | None = None,
        **columns: Any,
    ) -> list[float]:
        if completions is None:  # ms-swift passes them first, and no prompts.
            completions = prompts or ()
        return self._rewards_of(*self._pairs(completions, image=image, images=images, **columns)).tolist()

    def _pairs(self, completions: Sequence[Any], **columns: Any) -> tuple[list[Any], list[str]]:
        cells = next((columns[name] for name in _PHOTO_COLUMNS if columns.get(name) is not None), None)
        if cells is None:
            raise InputError("The VQAR reward needs the photos. Give the dataset an `image` or `images` column.")
        captions = list(map(completion_text, completions))
        for at, tokens in enumerate(columns.get("completion_ids", ()) if self._token_limit else ()):
            # TRL does not tell whether the last token that fits is the stop token. This project's trainers do.
            has_ended = "has_ended" in columns and columns["has_ended"][at]
            if len(tokens) == self._token_limit and not has_ended:
                captions[at] = whole_sentences(captions[at]) or captions[at]
        return list(map(_one_photo, cells)), captions


def _one_photo(cell: Any) -> Any:
    if not isinstance(cell, list | tuple):
        return cell
    if len(cell) != 1:
        raise InputError(f"A row holds {len(cell)} images, and a caption describes one. Keep one image in each row.")
    return cell[0]
