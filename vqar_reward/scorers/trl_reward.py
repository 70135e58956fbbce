"""The reward in the form that TRL's trainers call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import InputError
from vqar_reward.text.caption_style import main_style
from vqar_reward.text.chat_output import completion_text
from vqar_reward.text.sentences import whole_sentences

# This project's trainers also pass each photo undecoded, under which its cached features are found.
_PHOTO_COLUMNS = "image_source", "image", "images"
# From photos, their captions, the run's style, and whether malformed text is charged.
RewardsOf = Callable[[list[Any], list[str], str, bool], np.ndarray]


class TRLReward:
    """Not an `nn.Module`: TRL takes those for text classifiers and never shows them the photo.

    A caption that `token_limit` cut gets the lower of two rewards: that of its whole sentences, and that of all its
    text with no charge for its form. So an unfinished sentence can neither earn nor hide anything. A caption
    with no whole sentence is rewarded as it stands.
    """

    def __init__(
        self,
        name: str,
        rewards_of: RewardsOf,
        token_limit: int | None = None,
        photo_needs: PhotoNeeds | None = None,
        style: str | None = None,
    ) -> None:
        self.__name__ = name  # TRL logs it as rewards/<name>/mean.
        self.photo_needs = photo_needs or PhotoNeeds()  # This project's trainers get photos ready by it.
        self._rewards_of = rewards_of
        self._token_limit = token_limit
        self._style = style  # By default the first captions settle it.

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
        photos = _photos(columns | {"image": image, "images": images})
        captions = list(map(completion_text, completions))
        if not captions:
            return []
        self._style = style = self._style or main_style(captions)
        finished = list(captions)
        for row in self._cut_rows(columns):
            finished[row] = whole_sentences(captions[row]) or captions[row]
        rewards = self._rewards_of(photos, finished, style, True).copy()
        rows = [row for row, caption in enumerate(captions) if finished[row] != caption]
        if rows:
            in_full = self._rewards_of([photos[row] for row in rows], [captions[row] for row in rows], style, False)
            rewards[rows] = np.minimum(rewards[rows], in_full)
        return rewards.tolist()

    def _cut_rows(self, columns: dict[str, Any]) -> list[int]:
        lengths = list(map(len, columns.get("completion_ids", ()))) if self._token_limit else []
        # TRL does not tell whether the last token that fits is the stop token. This project's trainers do.
        has_ended = columns.get("has_ended", [False] * len(lengths))
        return [row for row, length in enumerate(lengths) if length == self._token_limit and not has_ended[row]]


def _photos(columns: dict[str, Any]) -> list[Any]:
    for name in _PHOTO_COLUMNS:
        if columns.get(name) is not None:
            return list(map(_one_photo, columns[name]))
    raise InputError("The VQAR reward needs the photos. Give the dataset an `image` or `images` column.")


def _one_photo(cell: Any) -> Any:
    if not isinstance(cell, list | tuple):
        return cell
    if len(cell) != 1:
        raise InputError(f"A row holds {len(cell)} images, and a caption describes one. Keep one image in each row.")
    return cell[0]
