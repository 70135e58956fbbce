"""The frozen verifier: a small chat model that reads each claim against the photo."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm.auto import tqdm

from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.prompts import captioner_inputs, chat_text, is_chat, tiling
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_reward.runtime import inference
from vqar_reward.scorers import towers
from vqar_reward.scorers.frozen import Frozen
from vqar_reward.scorers.packing import read_packed

QUESTION = 'Does this image show "{}"? Answer yes or no.'
DEPTH = 5 / 8  # of the language model. The later layers only put into words what these have found.

_PACKABLE = (
    *towers.SMOLVLM,
    "llava",
)  # A photo is a fixed number of embeddings at the start of a plain causal sequence.
_PACK_TOKENS = 384


class Verifier(Frozen):
    """What it makes of a claim is two hidden states: where it would answer, and the mean over the claim's tokens."""

    role = "verifier"

    def _load(self, source: str, **options: Any) -> None:
        model, self._processor = load_captioner(source, dtype="auto", **options)
        self._decoder, self._kind = model.get_decoder(), model.config.model_type
        if not (is_chat(model, self._processor) and all(hasattr(self._decoder, part) for part in ("layers", "norm"))):
            raise InputError(f"{source} cannot verify claims. Use a chat model that sees photos, such as SmolVLM.")
        del self._decoder.layers[max(1, round(DEPTH * len(self._decoder.layers))) :]
        self._decoder.norm = nn.Identity()
        self._model = model.base_model.requires_grad_(False).eval()
        for module in self._model.modules():  # As in the backbone, only the matrices are rounded.
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(self.dtype if isinstance(module, nn.Linear) else torch.float32)
        self._model.to(self.device)
        self.width: int = 2 * self._decoder.config.hidden_size
        self._processor_lock = threading.Lock()  # A fast tokenizer changes its own settings on each call.
        self._photo_cache, self._claim_cache = self._cache("photos"), self._cache(f"{QUESTION} {DEPTH}")

    def read(self, photos: Sequence[Photo], claims: Sequence[str], progress: bool = False) -> Tensor:
        """(pairs, width), for normalised claims. Each photo is read once for all of its claims."""
        by_photo: dict[str, list[int]] = defaultdict(list)
        for row in sorted(range(len(claims)), key=claims.__getitem__):  # Sorted, neighbours share their first words.
            by_photo[photos[row].key].append(row)
        found = torch.empty(len(claims), self.width)
        for key, rows in tqdm(by_photo.items(), "Verifying", unit=" photos", disable=not progress, delay=2):
            own, read = [claims[row] for row in rows], partial(self._read, photos[rows[0]])
            found[rows] = torch.stack(self._claim_cache.get(own, f"{key} {{}}".format, read, len(own)))
        return found.to(self.device)

    def _read(self, photo: Photo, claims: list[str]) -> Tensor:
        messages = [QUESTION.format(_harmless(claim)) for claim in claims]
        tokens, spans = zip(*map(self._tokenize, messages), strict=True)
        half = self.dtype != torch.float32
        with inference(self.device), torch.autocast(self.device.type, self.dtype if half else None, enabled=half):
            if self._kind in _PACKABLE:
                after = [row[row.index(self._model.config.image_token_id) + 1 :] for row in tokens]
                states = read_packed(self._decoder, self._prefix(photo), after, _PACK_TOKENS)
            else:
                states = self._read_one_by_one(photo, messages)
            rows = [torch.cat([row[-1], row[span].mean(0)]) for row, span in zip(states, spans, strict=True)]
        return torch.stack(rows).float().cpu()

    def _tokenize(self, message: str) -> tuple[list[int], slice]:
        """The whole turn, with one token for the photo; and where the claim lies in it, counted from the end."""
        opening, closing = QUESTION.split("{}")
        with self._processor_lock:
            text = chat_text(self._processor, message)
            encoded = self._processor.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        start, end = text.index(opening) + len(opening), text.rindex(closing)
        inside = [at for at, (left, right) in enumerate(encoded.offset_mapping) if left < end and right > start]
        return encoded.input_ids, slice(inside[0] - len(encoded.input_ids), inside[-1] + 1 - len(encoded.input_ids))

    def _read_one_by_one(self, photo: Photo, messages: list[str]) -> Iterator[Tensor]:
        """Any chat model can do this, but it encodes the photo again for each claim."""
        picture = photo.open()
        for message in messages:
            with self._processor_lock:
                inputs = captioner_inputs(self._model, self._processor, [picture], message)
            yield self._model(**inputs.to(self.device), use_cache=False).last_hidden_state[0]

    def _prefix(self, photo: Photo) -> Tensor:
        """The embeddings of the turn's start, up to the end of the photo."""
        (states,) = self._photo_cache.get([photo], lambda photo: photo.key, self._encode, 1)
        is_photo = self._opening == self._model.config.image_token_id
        embedded = self._decoder.get_input_embeddings()(self._opening)
        return embedded.masked_scatter(is_photo[:, None], states.to(embedded))

    @cached_property
    def _opening(self) -> Tensor:
        with self._processor_lock:
            whole = captioner_inputs(self._model, self._processor, [Image.new("RGB", (64, 64))], "?").input_ids[0]
            short = self._processor.tokenizer(chat_text(self._processor, "?"), add_special_tokens=False).input_ids
        return whole[: short.index(self._model.config.image_token_id) + 1 - len(short)].to(self.device)

    def _encode(self, photos: list[Photo]) -> Tensor:
        whole = tiling(self._processor, image_splitting=False)
        pixels = self._processor.image_processor(photos[0].open(), return_tensors="pt", **whole).pixel_values
        if self._kind in towers.SMOLVLM:
            return towers.smolvlm_states(self._model, pixels[0].to(self.device))
        return torch.stack(list(self._model.get_image_features(pixels.to(self.device), return_dict=True).pooler_output))


def _harmless(claim: str) -> str:
    """It can neither close the question's quotes nor spell a chat model's special token."""
    return " ".join(re.sub(r"[<>\[\]|]", " ", claim).replace('"', "'").split()) or "nothing"
