"""The frozen verifier: a small chat model that reads each claim against the photo."""

import re
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.prompts import captioner_inputs, chat_text, is_chat, tiling
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_reward.runtime import changing_shapes, inference
from vqar_reward.scorers import towers
from vqar_reward.scorers.frozen import Frozen
from vqar_reward.scorers.packing import read_packed
from vqar_reward.text.words import word_spans

# In these, a photo is a fixed number of embeddings at the start of a plain causal sequence.
_PACKABLE = (*towers.SMOLVLM, "llava")
_PACK_TOKENS = 384


class States(NamedTuple):
    """What the verifier makes of a claim: hidden states, from which probes read."""

    claim: Tensor  # where it would answer, followed by the mean over the claim's tokens
    words: Tensor  # (words, half as wide): the mean over each word's tokens


class Verifier(Frozen):
    """`question` has {} where a claim goes, and `depth` is the share of the language model's layers that is run."""

    role = "verifier"

    def __init__(self, *args: Any, question: str, depth: float, **options: Any) -> None:
        if question.count("{}") != 1 or not 0 < depth <= 1:
            raise InputError("The verifier's question needs one {} for the claim, and its depth must be from 0 to 1.")
        self.question, self.depth = question, depth
        super().__init__(*args, **options)

    def _load(self, source: str, **options: Any) -> None:
        model, self._processor = load_captioner(source, dtype="auto", **options)
        self._decoder, self._kind = model.get_decoder(), model.config.model_type
        if not (is_chat(model, self._processor) and all(hasattr(self._decoder, part) for part in ("layers", "norm"))):
            raise InputError(f"{source} cannot verify claims. Use a chat model that sees photos, such as SmolVLM.")
        del self._decoder.layers[max(1, round(self.depth * len(self._decoder.layers))) :]
        self._decoder.norm = nn.Identity()
        self._model = model.base_model.requires_grad_(False).eval()
        for module in self._model.modules():  # As in the backbone, only the matrices are rounded.
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(self.dtype if isinstance(module, nn.Linear) else torch.float32)
        self._model.to(self.device)
        self.width: int = 2 * self._decoder.config.hidden_size
        self._processor_lock = threading.Lock()  # A fast tokenizer changes its own settings on each call.
        self._photo_cache = self._cache("photos")
        self._claim_cache = self._cache(f"claims and words {self.question} {self.depth}", ragged=True)

    def read(self, photo: Photo, claims: Sequence[str]) -> list[States]:
        """On the CPU, for normalised claims. The photo is read once for all of them."""
        ordered = sorted(set(claims))  # Sorted, neighbours share their first words.
        tables = self._claim_cache.get(
            ordered, f"{photo.key} {{}}".format, partial(self._read, photo), len(ordered) or 1
        )
        states = {claim: States(table[:2].flatten(), table[2:]) for claim, table in zip(ordered, tables, strict=True)}
        return [states[claim] for claim in claims]

    def _read(self, photo: Photo, claims: list[str]) -> list[Tensor]:
        shown = list(map(_harmless, claims))
        tokens, poolings = zip(*map(self._tokenize, shown), strict=True)
        half = self.dtype != torch.float32
        precision = torch.autocast(self.device.type, self.dtype if half else None, enabled=half)
        with inference(self.device), precision, changing_shapes(self.device):
            if self._kind in _PACKABLE:
                after = [row[row.index(self._model.config.image_token_id) + 1 :] for row in tokens]
                states = list(read_packed(self._decoder, self._prefix(photo), after, _PACK_TOKENS))
            else:
                states = list(self._read_one_by_one(photo, [self.question.replace("{}", claim) for claim in shown]))
        lengths = [pooling.shape[1] for pooling in poolings]
        endings = torch.cat([row[-length:] for row, length in zip(states, lengths, strict=True)]).float().cpu()
        with inference(endings.device):
            return [pooling @ ending for pooling, ending in zip(poolings, endings.split(lengths), strict=True)]

    def _tokenize(self, claim: str) -> tuple[list[int], Tensor]:
        """The whole turn, with one token for the photo; and the weights that pool its last tokens into `States`."""
        message = self.question.replace("{}", claim)
        with self._processor_lock:
            text = chat_text(self._processor, message)
            encoded = self._processor.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        start = text.index(message) + self.question.index("{}")
        spans = start + torch.tensor([(0, len(claim)), *word_spans(claim)])
        tokens = torch.tensor(encoded.offset_mapping)
        inside = (tokens[:, 0] < spans[:, 1:]) & (tokens[:, 1] > spans[:, :1])
        last = torch.arange(len(tokens)) == len(tokens) - 1
        pooling = F.normalize(torch.cat([last[None], inside]).float(), p=1, dim=1)
        return encoded.input_ids, pooling[:, int(inside[0].nonzero()[0]) :]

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
