"""The frozen SigLIP backbone: photos and captions in, unit vectors out."""

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, AutoProcessor

from vqar_reward import ragged
from vqar_reward.data.images import Photo
from vqar_reward.data.pixels import PhotoNeeds, PillowPreprocessor
from vqar_reward.errors import InputError, without_message
from vqar_reward.frozen import siglip_layers, unpadded
from vqar_reward.frozen.frozen_model import Frozen
from vqar_reward.runtime import PLAIN_KERNELS, batched, inference, to_device
from vqar_reward.text.words import normalise

Token = TypeVar("Token")
_PHOTO_CACHE_BYTES = 24 << 20  # about 8,000 photos, which is more than training a reward comes back to
_CHUNK = 2048  # pairs that pass through the heads at once, which bounds their memory


def windows(tokens: list[Token], size: int) -> list[list[Token]]:
    """Cover `tokens` with full, evenly spaced windows that overlap by half or more.

    One token past the limit gives two nearly equal windows, so a score has no cliff there.
    """
    excess = len(tokens) - size
    if excess <= 0:
        return [tokens]
    steps = math.ceil(excess / (size // 2))
    starts = [round(excess * step / steps) for step in range(steps + 1)]
    return [tokens[start : start + size] for start in starts]


class Backbone(Frozen):
    role = "backbone"

    def __init__(self, name: str, *args: Any, skips_padding: bool = False, **options: Any) -> None:
        if skips_padding and name != unpadded.BACKBONE:
            raise InputError(f"unpadded=True needs the backbone {unpadded.BACKBONE}, not {name}. Leave it out.")
        self.skips_padding = skips_padding
        super().__init__(name, *args, **options)

    def _load(self, source: str, **options: Any) -> None:
        # transformers checks its own SigLIP defaults against each other, and warns about ids that no model uses.
        with without_message("transformers.configuration_utils", "between 0 and 31999), got 4940"):
            config = AutoConfig.from_pretrained(source, **options)
            if config.model_type != "siglip":
                raise InputError(f"{source} is a {config.model_type} model. Use a fixed-resolution SigLIP or SigLIP 2.")
            self._processor = AutoProcessor.from_pretrained(source, **options)
            model = AutoModel.from_pretrained(source, dtype=torch.float32, **PLAIN_KERNELS, **options)
        self._unpadded = unpadded.adapt(model.text_model, self.device) if self.skips_padding else None
        siglip_layers.multiply_in(self.dtype, model.vision_model, model.text_model)
        self._model = model.to(self.device).eval().requires_grad_(False)
        image_processor = self._processor.image_processor
        self._preprocessor = PillowPreprocessor(image_processor)
        side = max(image_processor.size["width"], image_processor.size["height"])
        self.photo_needs = PhotoNeeds(side, (self._preprocessor,))
        self.width: int = config.text_config.hidden_size
        self._context: int = config.text_config.max_position_embeddings
        self._tokenizer_lock = threading.Lock()  # A fast tokenizer changes its own settings on each call.
        self._batch_size = 8 if self.device.type == "cpu" else 64
        self._variant = f" unpadded {unpadded.digest()}" if self.skips_padding else ""
        self._photo_cache = self._cache("photos", max_bytes=_PHOTO_CACHE_BYTES)
        self._text_cache = self._cache(f"texts{self._variant}")

    @property
    def identity(self) -> str:
        return super().identity + self._variant

    @property
    def description(self) -> str:
        return super().description + (", with unpadded text" if self.skips_padding else "")

    def photos(self, photos: Sequence[Photo], progress: str | None = None) -> Tensor:
        """Unit vectors, (photos, width)."""
        key = attrgetter("key")
        size = self._batch_size
        return self._stack(
            self._photo_cache.get(photos, key, self._encode_photos, size, progress, self._preprocessor.resized)
        )

    def texts(self, texts: Sequence[str], progress: str | None = None) -> Tensor:
        """Unit vectors, (texts, width), for normalised texts. A long text gets the mean of its windows."""
        vectors = self._text_cache.get(texts, str, self._encode_texts, 2 * self._batch_size, progress)
        return self._stack(vectors)

    def pairs(
        self, photos: Sequence[Photo], texts: Sequence[str], progress: bool = False
    ) -> Iterator[tuple[Tensor, Tensor, Sequence[str]]]:
        """Photo vectors, text vectors and texts, a chunk at a time. Memory follows the distinct photos and texts."""
        distinct_photos = {photo.key: photo for photo in photos}
        distinct_texts = list(dict.fromkeys(texts))
        photo_vectors = self.photos(list(distinct_photos.values()), "Encoding photos" if progress else None)
        text_vectors = self.texts(distinct_texts, "Encoding captions" if progress else None)
        photo_rows = {key: row for row, key in enumerate(distinct_photos)}
        text_rows = {text: row for row, text in enumerate(distinct_texts)}
        for start in range(0, len(texts), _CHUNK):
            chunk_photos = photos[start : start + _CHUNK]
            chunk_texts = texts[start : start + _CHUNK]
            photo_indices = to_device([photo_rows[photo.key] for photo in chunk_photos], self.device)
            text_indices = to_device([text_rows[text] for text in chunk_texts], self.device)
            yield photo_vectors[photo_indices], text_vectors[text_indices], chunk_texts

    def cosines(self, photos: Sequence[Photo], texts: Sequence[str], progress: bool = False) -> Tensor:
        chunks = self.pairs(photos, list(map(normalise, texts)), progress)
        return torch.cat([(photo_vectors * text_vectors).sum(1) for photo_vectors, text_vectors, _ in chunks])

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Token ids, uncut and without the end token. A literal "<eos>" in a caption is only text."""
        with self._tokenizer_lock:
            return self._processor.tokenizer(
                list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False
            )["input_ids"]

    def padded(self, rows: list[list[int]]) -> Tensor:
        """SigLIP reads its last position and attends to the padding, so every row must fill the whole context."""
        end = self._processor.tokenizer.eos_token_id
        pad = self._processor.tokenizer.pad_token_id
        return torch.tensor([[*row, end] + [pad] * (self._context - 1 - len(row)) for row in rows])

    def form_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """With a leading space, a word has the same token at the start of a text as anywhere else."""
        return self.tokenize([f" {text}" if text else "" for text in texts])

    def embed(self, token_ids: Tensor) -> Tensor:
        """The backbone's input embeddings, which cost only a look-up."""
        return self._model.text_model.embeddings.token_embedding(to_device(token_ids, self.device))

    def word_embeddings(self, words: Sequence[str]) -> Tensor:
        """Unit vectors, (words, width), each the direction of its tokens' mean embedding."""
        tokens = self.form_tokens(words) if words else []
        embedded = self.embed(torch.tensor(list(chain.from_iterable(tokens)), dtype=torch.long))
        return F.normalize(ragged.pooled(embedded, ragged.consecutive(map(len, tokens)), "sum"), dim=1)

    def _stack(self, vectors: list[Tensor]) -> Tensor:
        return to_device(torch.stack(vectors) if vectors else torch.empty(0, self.width), self.device)

    def _encode_photos(self, resized: list[np.ndarray]) -> Tensor:
        with inference(self.device):
            pixels = self._preprocessor.normalised(resized, self.device)
            vectors = siglip_layers.photo_vectors(self._model.vision_model, pixels)
        return F.normalize(vectors, dim=-1)

    def _encode_texts(self, texts: list[str]) -> Tensor:
        pieces = [windows(tokens, self._context - 1) for tokens in self.tokenize(texts)]
        batches = batched(chain.from_iterable(pieces), 2 * self._batch_size)
        with inference(self.device):
            vectors = torch.cat([self._text_vectors(batch) for batch in batches])
        by_text = ragged.pooled(F.normalize(vectors, dim=-1), ragged.consecutive(map(len, pieces)), "mean")
        return F.normalize(by_text, dim=-1)

    def _text_vectors(self, rows: list[list[int]]) -> Tensor:
        tower = self._model.text_model
        tokens = to_device(self.padded(rows), self.device)
        if self._unpadded is None:
            return siglip_layers.text_vectors(tower, tokens)
        return self._unpadded.text_vectors(tower, tokens, list(map(len, rows)))
