"""The reward in the form that TRL's trainers call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vqar_reward.errors import InputError
from vqar_reward.text.chat import completion_text
from vqar_reward.text.sentences import whole_sentences
from vqar_reward.text.verdicts import Account, Credit

# This project's trainers also pass each photo undecoded, under which its cached features are found.
_PHOTO_COLUMNS = "image_source", "image", "images"


class TRLReward:
    """Not an `nn.Module`: TRL takes those for text classifiers and never shows them the photo."""

    def __init__(
        self,
        name: str,
        logits_of: Callable[[list[Any], list[str]], np.ndarray],
        accounts_of: Callable[[list[Any], list[str]], list[Account]] | None = None,
        token_limit: int | None = None,
    ) -> None:
        self.__name__ = name  # TRL logs it as rewards/<name>/mean.
        self._logits_of, self._accounts_of, self._token_limit = logits_of, accounts_of, token_limit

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
        return self._logits_of(*self._pairs(completions, image=image, images=images, **columns)).tolist()

    @property
    def keeps_accounts(self) -> bool:
        return self._accounts_of is not None

    def accounts(self, completions: Sequence[str], **columns: Any) -> list[Account]:
        """The same rewards as a call gives, with the part that each stretch of a completion earned."""
        assert self._accounts_of is not None
        photos, captions = self._pairs(completions, **columns)
        starts = [max(0, text.rfind(caption)) for text, caption in zip(completions, captions, strict=True)]
        return [
            Account([Credit(start + one.start, start + one.end, one.value) for one in account.credits], account.whole)
            for start, account in zip(starts, self._accounts_of(photos, captions), strict=True)
        ]

    def _pairs(self, completions: Sequence[Any], **columns: Any) -> tuple[list[Any], list[str]]:
        cells = next((columns[name] for name in _PHOTO_COLUMNS if columns.get(name) is not None), None)
        if cells is None:
            raise InputError("The VQAR reward needs the photos. Give the dataset an `image` or `images` column.")
        captions = list(map(completion_text, completions))
        for at, tokens in enumerate(columns.get("completion_ids", ()) if self._token_limit else ()):
            if len(tokens) == self._token_limit:
                captions[at] = whole_sentences(captions[at])
        return list(map(_one_photo, cells)), captions


def _one_photo(cell: Any) -> Any:
    if not isinstance(cell, list | tuple):
        return cell
    if len(cell) != 1:
        raise InputError(f"A row holds {len(cell)} images, and a caption describes one. Keep one image in each row.")
    return cell[0]
