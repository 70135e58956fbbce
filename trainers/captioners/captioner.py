"""What training needs from a captioner: sample captions, and give their log-probabilities."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, ClassVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from vqar_reward.captioning import generation
from vqar_reward.captioning.prompts import is_chat, needed_side, prompt_for, space_before_reply, tiling
from vqar_reward.data.images import Photo
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.runtime import changing_shapes

FAMILIES: dict[str, type["Captioner"]] = {}  # by the `model_type` of a config
Pick = Callable[[Tensor], tuple[Tensor, Tensor]]  # from logits, a token for each row and its log-probability
_LOGITS_AT_ONCE = 1 << 26  # 256 MB in float32, which a default batch of one-line captions stays within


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
    removed. Sampling and scoring share that one definition.
    """

    model_types: ClassVar[tuple[str, ...]]
    lora_targets: ClassVar[str]  # a regular expression over module names
    vision_parts: ClassVar[tuple[str, ...]]  # the modules and weights between the pixels and the decoder
    head_parts: ClassVar[tuple[str, ...]] = ("lm_head",)

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls).get("model_types", ()), cls))

    def __init__(
        self,
        model: nn.Module,
        processor: Any,
        prompt: str | None = None,
        feature_cache: str | None = None,
        image_splitting: bool = False,
    ) -> None:
        self.model = model
        self.processor = processor
        self.image_splitting = image_splitting
        self.stock: Any = model.get_base_model() if isinstance(model, PeftModel) else model
        self.prompt = prompt_for(self.stock, processor, prompt)
        self._feature_cache = feature_cache
        self._removed: Tensor | None = None
        # Set on the processor, since TRL calls it by itself and a saved captioner should be shown what it was tuned on.
        for name, value in tiling(processor, image_splitting).items():
            setattr(processor.image_processor, name, value)

    @abstractmethod
    def _draw(self, photos: Sequence[Photo], copies: int, max_length: int, pick: Pick) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probabilities, both (captions, steps). What follows a stop token is ignored."""

    @abstractmethod
    def _outputs(self, photos: Sequence[Photo], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """A table of hidden states, and its row after the prompt and each token. Equal histories may share one."""

    @property
    def _head(self) -> Callable[[Tensor], Tensor]:
        """From hidden states to logits, which are many times as large, and so are made a chunk at a time."""
        return self.stock.get_output_embeddings()

    def hold_features(self, batches: Sequence[Sequence[Photo]]) -> None:  # noqa: B027
        """These batches will be read several times. A family that can will keep their features on the device."""

    def check(self) -> None:  # noqa: B027
        """Raise if this model cannot be tuned. The families that have tests need no such check."""

    @cached_property
    def stop_tokens(self) -> list[int]:
        return generation.stop_tokens(self.stock, self.processor)

    @property
    def vision_weights(self) -> list[nn.Parameter]:
        parts = tuple(f"{part}." for part in self.vision_parts)
        return [weight for name, weight in self.stock.named_parameters() if f"{name}.".startswith(parts)]

    @property
    def photo_needs(self) -> PhotoNeeds:
        return PhotoNeeds(needed_side(self.stock, self.processor, self.image_splitting))

    @property
    def device(self) -> torch.device:
        return self.stock.device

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

        def pick(logits: Tensor) -> tuple[Tensor, Tensor]:
            policy = self._policy(logits, temperature or 1.0)
            drawn = _drawn_from(policy.exp(), generator) if temperature else policy.argmax(1, True)
            return drawn[:, 0], policy.gather(1, drawn)[:, 0]

        with self.evaluating(), changing_shapes(self.device):
            return self._ended(*self._draw(photos, copies, max_length, pick))

    @torch.no_grad()
    def search(self, photos: Sequence[Photo], beams: int, max_length: int = 32) -> Samples:
        """The beams that the stock `generate` finds, token for token. Their `log_probs` are left at zero."""
        with self.evaluating(), changing_shapes(self.device):
            tokens = self._beams(photos, beams, max_new_tokens=max_length, suppress_tokens=self._removed_tokens)
        return self._ended(tokens, torch.zeros_like(tokens, dtype=torch.float))

    def caption(self, photos: Sequence[Photo], max_length: int = 32, batch_size: int = 16) -> list[str]:
        """The greedy caption of each photo."""
        batches = (photos[start : start + batch_size] for start in range(0, len(photos), batch_size))
        written = [self.sample(batch, max_length=max_length) for batch in batches]
        if not all(self.is_stop(samples.tokens[:, -1]).all() for samples in written):
            generation.warn_of_cut_captions(max_length, "--max_completion_length")
        return [text for samples in written for text in samples.texts]

    def log_probs(self, photos: Sequence[Photo], tokens: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each token's teacher-forced log-probability, and the policy's entropy there. Mask both."""
        table, rows = self._outputs(photos, tokens[:, :-1])

        def of_rows(outputs: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
            policy = self._policy(self._head(outputs), temperature)
            return policy[rows, tokens], torch.special.entr(policy.detach().exp()).sum(-1)[rows]

        size = max(1, _LOGITS_AT_ONCE // self._vocabulary)
        if len(table) <= size:
            return of_rows(table, rows, tokens)
        # A chunk's logits are dropped at once, and computed again in the backward pass.
        log_probs = []
        entropies = []
        for chunk_rows, chunk_tokens in zip(rows.flatten().split(size), tokens.flatten().split(size), strict=True):
            in_order = torch.arange(len(chunk_rows), device=chunk_rows.device)
            log_prob, entropy = checkpoint(of_rows, table[chunk_rows], in_order, chunk_tokens, use_reentrant=False)
            log_probs.append(log_prob)
            entropies.append(entropy)
        return torch.cat(log_probs).view_as(tokens), torch.cat(entropies).view_as(tokens)

    def tokenize(self, captions: Sequence[str], max_length: int) -> tuple[Tensor, Tensor]:
        """Tokens and mask of written captions, as `sample` would have made them."""
        banned = set(self._banned_tokens)
        stop = self.stop_tokens[0]
        space = space_before_reply(self.processor) if is_chat(self.stock, self.processor) else ""
        encoded = self.processor.tokenizer([space + text for text in captions], add_special_tokens=False)["input_ids"]
        rows = []
        for token_ids in encoded:
            allowed = [token for token in token_ids if token not in banned]
            rows.append(torch.tensor([*allowed, stop][:max_length]))
        tokens = pad_sequence(rows, batch_first=True, padding_value=stop)
        mask = torch.arange(tokens.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        return tokens.to(self.device), mask.to(self.device)

    def decode(self, tokens: Tensor, mask: Tensor) -> list[str]:
        return generation.decode(self.processor, token_lists(tokens, mask))

    def frozen_copy(self) -> "Captioner":
        """A snapshot of the weights. A frozen vision encoder is shared and not copied."""
        shared = [] if self._vision_trains else self.vision_weights
        already_copied = {id(weight): weight for weight in shared}  # `deepcopy` takes these as they are.
        model = copy.deepcopy(self.model, already_copied).requires_grad_(False).eval()
        return type(self)(model, self.processor, self.prompt, image_splitting=self.image_splitting)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For decoding: in training mode, activation checkpointing drops its cache."""
        was_training = self.model.training
        self.model.eval()
        try:
            yield
        finally:
            self.model.train(was_training)

    def _beams(self, photos: Sequence[Photo], count: int, **options: Any) -> Tensor:
        tokens, _ = generation.generate_tokens(
            self.stock, self.processor, photos, count, self.prompt, self.image_splitting, **options
        )
        return tokens

    def _ended(self, tokens: Tensor, log_probs: Tensor) -> Samples:
        is_stop = self.is_stop(tokens)
        earlier_stops = is_stop.cumsum(1) - is_stop.long()
        mask = earlier_stops == 0
        length = int(mask.sum(1).max())
        tokens = tokens.where(mask, self.stop_tokens[0])[:, :length]
        log_probs = log_probs.where(mask, 0.0)[:, :length]
        mask = mask[:, :length]
        return Samples(tokens, mask, log_probs, self.decode(tokens, mask))

    def is_stop(self, tokens: Tensor) -> Tensor:
        return reduce(torch.logical_or, (tokens == stop for stop in self.stop_tokens))

    def _policy(self, logits: Tensor, temperature: float) -> Tensor:
        if self._removed is None or self._removed.device != logits.device:  # Made once: copying it waits for a GPU.
            removed = torch.zeros(logits.shape[-1])
            removed[[token for token in self._removed_tokens if token < len(removed)]] = -torch.inf
            self._removed = removed.to(logits.device)
        return torch.add(self._removed, logits.float(), alpha=1 / temperature).log_softmax(-1)

    @cached_property
    def _banned_tokens(self) -> list[int]:
        tokenizer = self.processor.tokenizer
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        return sorted(added.union(tokenizer.all_special_ids).difference(self.stop_tokens))

    @cached_property
    def _removed_tokens(self) -> list[int]:
        """Also those that the tokenizer does not know, such as BLIP's start token."""
        return [*self._banned_tokens, *range(len(self.processor.tokenizer), self._vocabulary)]

    @property
    def _vocabulary(self) -> int:
        return self.stock.config.get_text_config(decoder=True).vocab_size

    @cached_property
    def _vision_trains(self) -> bool:
        # Read once: peft clears `requires_grad` while it has the adapter switched off.
        return any(weight.requires_grad for weight in self.vision_weights)


@contextmanager
def inputs_of(head: nn.Module) -> Iterator[list[Tensor]]:
    """The hidden states that a model's `forward` gives its `head`, which then makes logits only of the last."""
    captured: list[Tensor] = []

    def capture(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        captured.append(inputs[0])
        return (inputs[0][:, -1:],)

    with head.register_forward_pre_hook(capture):
        yield captured


def _drawn_from(probabilities: Tensor, generator: torch.Generator | None) -> Tensor:
    """A token for each row. `multinomial` draws a random number for every token, which is slow on a CPU."""
    if not probabilities.is_cpu:
        return torch.multinomial(probabilities, 1, generator=generator)
    cumulative = probabilities.cumsum(1)
    uniform = 1 - torch.rand(len(cumulative), 1, generator=generator)  # Above zero, where no token lies.
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=cumulative.shape[1] - 1)


def token_lists(tokens: Tensor, mask: Tensor) -> list[list[int]]:
    return [row[row >= 0].tolist() for row in tokens.where(mask, -1).cpu()]
