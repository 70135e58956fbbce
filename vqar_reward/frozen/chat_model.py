"""Any chat model that sees photos, run through its stock processor and `forward` for the start of its reply."""

import copy
import logging
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from vqar_reward.cache import FeatureCache
from vqar_reward.captioning.loading import in_four_bits, load_captioner
from vqar_reward.captioning.prompts import chat_inputs, chat_text, is_chat, needed_side
from vqar_reward.data.images import Photo
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import InputError
from vqar_reward.frozen.frozen_model import Frozen
from vqar_reward.runtime import batched, changing_shapes, inference, to_device

logger = logging.getLogger(__name__)

# Each row of a pass holds its own copy of its photo's keys and values, which is 150 MB for a model of 8B parameters.
_ROWS_AT_ONCE = 16
_VISION_PARTS = "visual", "vision_model", "vision_tower", "connector", "multi_modal_projector"  # in several families
_TRIAL_MESSAGES = "Is this a red photo?", "Is this a photo of a dog on the grass, in the snow?"
_TOLERANCE = {True: 1e-3, False: 0.1}  # of a logit, in spreads of the logits, by whether the weights are float32


class ChatModel(Frozen):
    role = "judge"

    def __init__(self, *args: Any, load_in_4bit: bool = False, **options: Any) -> None:
        self._in_four_bits = load_in_4bit
        super().__init__(*args, **options)

    def _load(self, source: str, **options: Any) -> None:
        if self._in_four_bits:
            kept = ["lm_head", *(f"model.{part}" for part in _VISION_PARTS)]
            options |= in_four_bits(self.dtype, self.device, kept)
        options.setdefault("device_map", {"": self.device})
        model, self._processor = load_captioner(source, dtype=self.dtype, **options)
        if not is_chat(model, self._processor):
            raise InputError(f"{source} is no chat model, so it cannot judge claims. Use one such as Qwen3-VL.")
        self._model = model.requires_grad_(False).eval()
        self.photo_needs = PhotoNeeds(needed_side(model, self._processor, image_splitting=False))
        self._lock = threading.Lock()  # Qwen-VL keeps a photo's positions between two passes.
        self.shares_photos = self._can_share_photos()
        if not self.shares_photos:
            logger.warning("Warning: %s must read a photo again for each claim, which is slow.", source)

    @property
    def identity(self) -> str:
        return super().identity + (" in 4 bits" if self._in_four_bits else "")

    @property
    def description(self) -> str:
        return super().description + (" and 4 bits" if self._in_four_bits else "")

    def cache_for(self, kind: str) -> FeatureCache:
        return self._cache(f"{kind} {self._in_four_bits}", max_bytes=1 << 20)

    def tokens_that_spell(self, words: Collection[str]) -> dict[int, str]:
        """Each token that is one of these words, in any case and with or without a space before it."""
        tokenizer = self._processor.tokenizer
        candidates = [token for piece, token in tokenizer.get_vocab().items() if piece.lower().endswith(tuple(words))]
        spellings = {token: tokenizer.decode([token]) for token in sorted(candidates)}
        return {token: spelling for token, spelling in spellings.items() if spelling.strip().lower() in words}

    def first_token_logits(self, photos: Sequence[Photo], messages: Sequence[str], tokens: list[int]) -> Tensor:
        """For each photo and message, on the CPU, the logit that the reply begins with each of `tokens`."""
        rows_of = defaultdict(list)
        for row, photo in enumerate(photos):
            rows_of[photo.key].append(row)
        groups = [rows for rows in rows_of.values() if len(rows) > 1 and self.shares_photos]
        shared_rows = [row for rows in groups for row in rows]
        other_rows = sorted(set(range(len(photos))).difference(shared_rows))

        columns = to_device(tokens, self.device)
        logits = []
        with self._lock, inference(self.device), changing_shapes(self.device):
            for rows in groups:
                shared = self._after_one_photo(photos[rows[0]].open(), [messages[row] for row in rows])
                logits.append(shared[:, columns])
            for rows in batched(other_rows, _ROWS_AT_ONCE):
                whole = self._in_whole_turns([photos[row].open() for row in rows], [messages[row] for row in rows])
                logits.append(whole[:, columns])
        return torch.cat(logits).float().cpu()[torch.tensor(shared_rows + other_rows).argsort()]

    def _in_whole_turns(self, pictures: list[Image.Image], messages: Sequence[str]) -> Tensor:
        inputs = self._inputs(pictures, messages)
        return self._last_logits(inputs["attention_mask"].sum(1), **inputs, use_cache=False)

    def _after_one_photo(self, picture: Image.Image, messages: Sequence[str]) -> Tensor:
        """The photo and the words that all turns start with are read once. Each turn's rest goes on from there."""
        turns = self._processor.tokenizer(list(map(self._turn, messages)), add_special_tokens=False).input_ids
        shared_length = _shared_length([turn[:-1] for turn in turns])  # Each keeps at least its last token.
        rests = [turn[shared_length:] for turn in turns]

        # The processor expands the photo to many tokens, so the shared part is found from the end.
        first_turn = self._inputs([picture], messages[:1])
        by_token = [name for name, value in first_turn.items() if value.shape == first_turn["input_ids"].shape]
        opening = first_turn | {name: first_turn[name][:, : -len(rests[0])] for name in by_token}
        cache = self._model(**opening, use_cache=True, logits_to_keep=1).cache

        logits = []
        for batch in batched(rests, _ROWS_AT_ONCE):
            copies = copy.deepcopy(cache)
            copies.reorder_cache(to_device([0] * len(batch), self.device))
            lengths = list(map(len, batch))
            # No token sees those after it, so the padding needs no mask.
            padded = [rest + rest[-1:] * (max(lengths) - len(rest)) for rest in batch]
            inputs = {"input_ids": to_device(padded, self.device), "cache": copies, "use_cache": True}
            logits.append(self._last_logits(to_device(lengths, self.device), **inputs))
        return torch.cat(logits)

    def _last_logits(self, lengths: Tensor, **inputs: Any) -> Tensor:
        """Of rows that are padded on the right. The head gets only their last states, since logits are large."""

        def last_states(_: nn.Module, head_inputs: tuple[Tensor]) -> tuple[Tensor]:
            (states,) = head_inputs
            return (states[torch.arange(len(states), device=states.device), lengths - 1, None],)

        with self._model.get_output_embeddings().register_forward_pre_hook(last_states):
            return self._model(**inputs).logits[:, 0]

    def _inputs(self, pictures: list[Image.Image], messages: Sequence[str]) -> dict[str, Tensor]:
        inputs = chat_inputs(self._processor, pictures, list(map(self._turn, messages)), padding_side="right")
        return dict(inputs.to(self.device, self.dtype))

    def _turn(self, message: str) -> str:
        """A model whose template always starts it thinking finds its thoughts already closed."""
        text = chat_text(self._processor, message)
        return f"{text}\n</think>\n\n" if text.rstrip().endswith("<think>") else text

    def _can_share_photos(self) -> bool:
        """Not where the photo comes after the message, or where a prompt's words attend to later ones."""
        picture = Image.new("RGB", (96, 64), "red")
        with inference(self.device), changing_shapes(self.device):
            expected = self._in_whole_turns([picture] * len(_TRIAL_MESSAGES), _TRIAL_MESSAGES).float()
            try:
                shared = self._after_one_photo(picture, _TRIAL_MESSAGES).float()
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                return False
        is_exact = self.dtype == torch.float32 and not self._in_four_bits
        return bool((shared - expected).abs().mean() <= _TOLERANCE[is_exact] * expected.std())


def _shared_length(rows: Sequence[Sequence[int]]) -> int:
    """How many tokens all of them start with."""
    columns = zip(*rows, strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
