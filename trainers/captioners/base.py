"""What training needs from a captioner: encode photos, sample captions, and give their log-probabilities."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from peft import PeftModel
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from vqar_reward.cache import FeatureCache
from vqar_reward.captioning import generation
from vqar_reward.data.images import Photo

FAMILIES: dict[str, type["Captioner"]] = {}  # by the `model_type` of a config
_CACHE_BYTES = 256 << 20  # A rollout and the probe photos fit, and memory stays flat however many photos follow.


@dataclass
class Samples:
    """Captions in photo order: all of the first photo's, then all of the second's."""

    tokens: Tensor  # (captions, length), without the prompt
    mask: Tensor  # true up to and including the stop token
    log_probs: Tensor
    texts: list[str]


class Captioner(ABC):
    """A view of a stock or peft model. It owns no weights, so `Trainer` saves the model as it is.

    The policy is the softmax of the logits over `temperature`, with every special token but the stop token
    removed. Sampling and scoring share that one definition. The captions of a photo share its encoding.
    """

    model_types: ClassVar[tuple[str, ...]]
    lora_targets: ClassVar[str]  # a regular expression over module names
    vision_parts: ClassVar[tuple[str, ...]]  # the modules and weights between the pixels and the decoder

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls).get("model_types", ()), cls))

    def __init__(self, model: nn.Module, processor: Any, prompt: str | None = None, feature_cache: str | None = None):
        self.model, self.processor, self.prompt = model, processor, prompt
        self.stock: Any = model.get_base_model() if isinstance(model, PeftModel) else model
        self._feature_cache = feature_cache

    @property
    @abstractmethod
    def _prompt_tokens(self) -> list[int]:
        """What the decoder reads before the caption."""

    @abstractmethod
    def _encode(self, pictures: list[Image.Image]) -> Tensor:
        """What the decoder sees of each picture, (pictures, positions, width)."""

    @abstractmethod
    def _start(self, states: Tensor, tokens: Tensor, use_cache: bool) -> tuple[Tensor, Cache | None]:
        """Logits after the prompt and after each of `tokens`, whose rows are divided evenly among the photos."""

    @abstractmethod
    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        """Logits after each of `tokens`, which continue what `cache` holds."""

    def _teacher_force(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of `_start` as a table, and the row for each place. Places with one history may share a row."""
        logits, _ = self._start(states, tokens, use_cache=False)
        return logits.flatten(0, 1), torch.arange(logits.shape[:2].numel(), device=self.device).view(logits.shape[:2])

    @property
    def stop_tokens(self) -> list[int]:
        """The first is the one that written captions end with."""
        configured = self._generation_config.eos_token_id
        stops = [*(configured if isinstance(configured, list) else [configured]), self.processor.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(stops) if token is not None]

    @property
    def vision_weights(self) -> list[nn.Parameter]:
        parts = tuple(f"{part}." for part in self.vision_parts)
        return [weight for name, weight in self.stock.named_parameters() if f"{name}.".startswith(parts)]

    @property
    def device(self) -> torch.device:
        return self.stock.device

    def encode(self, photos: Sequence[Photo]) -> Tensor:
        """Photo states, cached when the vision encoder is frozen."""
        if self._vision_trains:
            return self._encode([photo.open() for photo in photos])
        kind = self.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.stock.dtype

        def encode(batch: list[Photo]) -> Tensor:
            with torch.no_grad():
                return self._encode([photo.open() for photo in batch]).to(dtype)

        states = self._states.get(photos, lambda photo: f"{photo.key} {dtype}", encode, 4 if kind == "cpu" else 32)
        return torch.stack(states).to(self.device)

    @torch.no_grad()
    def sample(
        self,
        photos: Sequence[Photo],
        copies: int = 1,
        max_length: int = 32,
        temperature: float = 0.0,
        generator: torch.Generator | None = None,
    ) -> Samples:
        """Draw `copies` captions for each photo. Temperature 0 decodes greedily."""
        stops = torch.tensor(self.stop_tokens, device=self.device)
        running = torch.ones(len(photos) * copies, dtype=torch.bool, device=self.device)
        steps: list[tuple[Tensor, Tensor, Tensor]] = []
        with _evaluating(self.model):  # In training mode, activation checkpointing drops the decoding cache.
            states = self.encode(photos)
            logits, cache = self._start(states, stops.new_empty(len(running), 0), use_cache=True)
            while True:
                policy = self._policy(logits[:, -1], temperature or 1.0)
                drawn = (
                    torch.multinomial(policy.exp(), 1, generator=generator)[:, 0] if temperature else policy.argmax(-1)
                )
                token = drawn.where(running, stops[0])
                steps.append((token, running, policy.gather(1, token[:, None])[:, 0] * running))
                running = running & ~torch.isin(token, stops)
                if len(steps) == max_length or not running.any():
                    break
                logits = self._step(states, token[:, None], cache)
        tokens, mask, log_probs = (torch.stack(column, dim=1) for column in zip(*steps, strict=True))
        return Samples(tokens, mask, log_probs, self.decode(tokens, mask))

    def caption(self, photos: Sequence[Photo], max_length: int = 32, batch_size: int = 16) -> list[str]:
        """The greedy caption of each photo."""
        batches = (photos[start : start + batch_size] for start in range(0, len(photos), batch_size))
        return [text for batch in batches for text in self.sample(batch, max_length=max_length).texts]

    def log_probs(self, photos: Sequence[Photo], tokens: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each token's teacher-forced log-probability, and the policy's entropy there. Mask both."""
        logits, rows = self._teacher_force(self.encode(photos), tokens[:, :-1])
        policy = self._policy(logits, temperature)
        return policy[rows, tokens], torch.special.entr(policy.detach().exp()).sum(-1)[rows]

    def tokenize(self, captions: Sequence[str], max_length: int) -> tuple[Tensor, Tensor]:
        """Tokens and mask of written captions, as `sample` would have made them."""
        banned, stop = set(self._banned_tokens), self.stop_tokens[0]
        encoded = self.processor.tokenizer(list(captions), add_special_tokens=False)["input_ids"]
        rows = [torch.tensor([*(token for token in row if token not in banned), stop][:max_length]) for row in encoded]
        tokens = pad_sequence(rows, batch_first=True, padding_value=stop)
        mask = torch.arange(tokens.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        return tokens.to(self.device), mask.to(self.device)

    def decode(self, tokens: Tensor, mask: Tensor) -> list[str]:
        rows = [row[kept].tolist() for row, kept in zip(tokens.cpu(), mask.cpu(), strict=True)]
        return generation.decode(self.processor, rows)

    def frozen_copy(self) -> "Captioner":
        """A snapshot of the weights. A frozen vision encoder and its cached states are shared, not copied."""
        shared = [] if self._vision_trains else self.vision_weights
        model = copy.deepcopy(self.model, {id(weight): weight for weight in shared}).requires_grad_(False).eval()
        snapshot = type(self)(model, self.processor, self.prompt)
        if shared:
            snapshot._states = self._states
        return snapshot

    def _pixels(self, pictures: list[Any]) -> Tensor:
        pixels = self.processor.image_processor(pictures, return_tensors="pt")["pixel_values"]
        return pixels.to(self.device, self.stock.dtype)

    @property
    def _generation_config(self) -> Any:
        return self.stock.generation_config

    @property
    def _prefix_tokens(self) -> list[int]:
        return self.processor.tokenizer(self.prompt or "", add_special_tokens=False)["input_ids"]

    def _policy(self, logits: Tensor, temperature: float) -> Tensor:
        removed = torch.zeros(logits.shape[-1], device=logits.device)
        removed[[token for token in self._banned_tokens if token < len(removed)]] = -torch.inf
        removed[len(self.processor.tokenizer) :] = -torch.inf  # BLIP's start token is unknown to its tokenizer.
        return torch.add(removed, logits.float(), alpha=1 / temperature).log_softmax(-1)

    @cached_property
    def _banned_tokens(self) -> list[int]:
        tokenizer = self.processor.tokenizer
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        return sorted(added.union(tokenizer.all_special_ids).difference(self.stop_tokens))

    @cached_property
    def _vision_trains(self) -> bool:
        # Read once: peft clears `requires_grad` while it has the adapter switched off.
        return any(weight.requires_grad for weight in self.vision_weights)

    @cached_property
    def _states(self) -> FeatureCache:
        identity = hashlib.sha256(self.processor.image_processor.to_json_string().encode())
        if self._feature_cache:  # Named by its weights, an encoder keeps its entries from one checkpoint to the next.
            for weight in self.vision_weights:
                identity.update(weight.detach().float().cpu().numpy().tobytes())
        return FeatureCache(identity.hexdigest(), self._feature_cache, _CACHE_BYTES)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)
