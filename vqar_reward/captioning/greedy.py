"""Each photo's greedy caption by one captioner or several, written as the tuned ones were tuned to."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from vqar_reward.captioning.generation import decode, generate_tokens, stop_tokens, warn_of_cut_captions
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.prompts import is_chat, prompt_for
from vqar_reward.captioning.tuning import Tuning
from vqar_reward.data.images import Photo
from vqar_reward.data.tables import Row
from vqar_reward.runtime import batched, choose_device, encoder_dtype, fast_dtype

REACHED_LIMIT = "reached_limit"  # the column that says whether the token limit ended a caption
_MAX_NEW_TOKENS = 96  # room for a paragraph
_BATCH = 8  # It bounds how many photos are in memory at once.


class Decoding(NamedTuple):
    prompt: str
    max_new_tokens: int
    image_splitting: bool


class Captioned(NamedTuple):
    captioner: str
    decoding: Decoding
    rows: list[Row]  # for each photo, its `caption` and how that came about


def caption_photos(
    tunings: Mapping[str, Tuning | None],
    photos: Sequence[Photo],
    prompt: str | None = None,
    max_new_tokens: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Iterator[Captioned]:
    """`tunings` has each captioner's, by its name. One captioner is in memory at a time, and the tuned ones come first.

    By default all get the highest token limit that any was tuned with. A tuned one gets its own prompt, and an untuned
    one that of the last tuned one of its kind: a chat model's message is no prefix for BLIP.
    """
    limits = [tuning.max_new_tokens for tuning in tunings.values() if tuning and tuning.max_new_tokens]
    limit = max_new_tokens or max(limits, default=_MAX_NEW_TOKENS)
    torch_device = choose_device(device)
    tuned_by_kind: dict[str, Decoding] = {}

    def caption(name: str, tuning: Tuning | None) -> Captioned:
        model, processor = load_captioner(name, dtype=encoder_dtype(dtype) or fast_dtype(torch_device))
        model.to(torch_device)
        kind = "chat" if is_chat(model, processor) else model.config.model_type
        if tuning:
            decoding = Decoding(prompt_for(model, processor, tuning.prompt), limit, tuning.image_splitting)
            tuned_by_kind[kind] = decoding
        else:
            decoding = tuned_by_kind.get(kind, Decoding("", limit, image_splitting=False))
            # A published BLIP writes noise without its prefix, which would hand the other a win.
            decoding = decoding._replace(prompt=prompt_for(model, processor, decoding.prompt or None))
        if prompt is not None:
            decoding = decoding._replace(prompt=prompt)
        rows = []
        for batch in batched(tqdm(photos, f"Captioning with {name}", unit=" photos"), _BATCH):
            for photo, cells in zip(batch, _written(model, processor, batch, decoding), strict=True):
                rows.append(cells | {"source": name} | (tuning or Tuning()).cells(photo))
        return Captioned(name, decoding, rows)

    for name in sorted(tunings, key=lambda name: tunings[name] is None):
        yield caption(name, tunings[name])


def _written(model: Any, processor: Any, photos: list[Photo], decoding: Decoding) -> Iterator[Row]:
    prompt, limit, image_splitting = decoding
    tokens, _ = generate_tokens(model, processor, photos, 1, prompt, image_splitting, max_new_tokens=limit)
    ends = tokens.new_tensor([*processor.tokenizer.all_special_ids, *stop_tokens(model, processor)])
    have_ended = torch.isin(tokens[:, -1], ends) | (tokens.shape[1] < limit)
    if not have_ended.all():
        warn_of_cut_captions(limit, "--max-new-tokens")
    for caption, has_ended in zip(decode(processor, tokens), have_ended.tolist(), strict=True):
        yield {"caption": caption, REACHED_LIMIT: "no" if has_ended else "yes"}
