"""The frozen verifier: a small chat model that reads each claim against the photo."""

import re
import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vqar_reward import ragged
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.prompts import captioner_inputs, chat_text, is_chat, needed_side, tiling
from vqar_reward.data.images import Photo
from vqar_reward.data.pixels import PhotoNeeds, Preprocessor
from vqar_reward.errors import InputError
from vqar_reward.frozen import siglip_layers
from vqar_reward.frozen.frozen_model import Frozen
from vqar_reward.frozen.packing import read_packed
from vqar_reward.runtime import batched, changing_shapes, inference, to_device
from vqar_reward.text.words import word_spans

# In these, a photo is a fixed number of embeddings at the start of a plain causal sequence.
_PACKABLE = (*siglip_layers.SMOLVLM, "llava")
_PACK_TOKENS = 384  # Attention costs the square of this, and each pass has a cost of its own.
_PHOTOS_AT_ONCE = 16  # on an accelerator. A CPU gains nothing from a batch, and would pay for its padding.
_CLAIM = "\uffff"  # a noncharacter, which holds the claim's place in the chat template


class ClaimStates(NamedTuple):
    """What the verifier makes of some claims: hidden states, from which probes read."""

    claims: Tensor  # for each claim, the state where it would answer, followed by the mean over the claim's tokens
    words: Tensor  # half as wide: for each word of each claim, the mean over its tokens
    word_counts: list[int]  # of each claim

    @property
    def word_rows(self) -> list[range]:
        return ragged.consecutive(self.word_counts)


class _Turn(NamedTuple):
    """The user's turn that asks about a claim."""

    tokens: list[int]  # with one for the photo
    # The tokens whose mean is each row of its table: the last, the claim's, and each word's. They count from the end.
    pools: list[range]


class Verifier(Frozen):
    """`question` has {} where a claim goes, and `depth` is the share of the language model's layers that is run."""

    role = "verifier"

    def __init__(self, *args: Any, question: str, depth: float, **options: Any) -> None:
        if question.count("{}") != 1 or not 0 < depth <= 1:
            raise InputError("The verifier's question needs one {} for the claim, and its depth must be from 0 to 1.")
        self.question = question
        self.depth = depth
        super().__init__(*args, **options)

    def _load(self, source: str, **options: Any) -> None:
        model, self._processor = load_captioner(source, dtype="auto", **options)
        self._decoder = model.get_decoder()
        self._kind = model.config.model_type
        if not (is_chat(model, self._processor) and all(hasattr(self._decoder, part) for part in ("layers", "norm"))):
            raise InputError(f"{source} cannot verify claims. Use a chat model that sees photos, such as SmolVLM.")
        kept_layers = max(1, round(self.depth * len(self._decoder.layers)))
        del self._decoder.layers[kept_layers:]
        self._decoder.norm = nn.Identity()
        self._model = model.base_model.requires_grad_(False).eval()
        for module in self._model.modules():  # As in the backbone, only the matrices are rounded.
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(self.dtype if isinstance(module, nn.Linear) else torch.float32)
        self._model.to(self.device)
        self.width: int = 2 * self._decoder.config.hidden_size
        untiled = tiling(self._processor, image_splitting=False)
        self._preprocessor = Preprocessor(self._processor.image_processor, **untiled)
        side = needed_side(model, self._processor, image_splitting=False)
        self.photo_needs = PhotoNeeds(side, (self._preprocessor,) if self._kind in _PACKABLE else ())
        self._photos_at_once = 1 if self.device.type == "cpu" else _PHOTOS_AT_ONCE
        self._processor_lock = threading.Lock()  # A fast tokenizer changes its own settings on each call.
        self._photo_cache = self._cache("photos")
        self._claim_cache = self._cache(f"claims and words {self.question} {self.depth}", ragged=True)

    def read(self, photos: Sequence[Photo], claims: Sequence[str]) -> ClaimStates:
        """For normalised claims, each with its photo. A photo is read once for all of its claims."""
        pairs = list(zip(photos, claims, strict=True))
        tables = self._claim_cache.get(pairs, _pair_key, self._tables, len(pairs) or 1)
        # A table's first two rows are about the whole claim, and the others about its words.
        claim_rows = [torch.empty(0, self.width), *(table[:2].view(1, -1) for table in tables)]
        word_rows = [torch.empty(0, self.width // 2), *(table[2:] for table in tables)]
        return ClaimStates(
            to_device(torch.cat(claim_rows), self.device),
            to_device(torch.cat(word_rows), self.device),
            [len(table) - 2 for table in tables],
        )

    def _tables(self, pairs: list[tuple[Photo, str]]) -> list[Tensor]:
        """For each pair, on the CPU, a row for each of its turn's `pools`."""
        # Sorted, a photo's claims lie together, and neighbours share their first words.
        order = sorted(range(len(pairs)), key=lambda row: (pairs[row][0].key, pairs[row][1]))
        sorted_pairs = [pairs[row] for row in order]
        photos = [photo for photo, _ in sorted_pairs]
        claims = [_harmless(claim) for _, claim in sorted_pairs]
        turns = self._turns(claims)

        is_half_precision = self.dtype != torch.float32
        autocast_dtype = self.dtype if is_half_precision else None
        precision = torch.autocast(self.device.type, autocast_dtype, enabled=is_half_precision)
        with inference(self.device), precision, changing_shapes(self.device):
            if self._kind in _PACKABLE:
                pooled = list(self._read_packed(photos, turns))
            else:
                pooled = list(self._read_singly(photos, claims, turns))
        tables = torch.cat(pooled).cpu().split([len(turn.pools) for turn in turns])
        by_row = dict(zip(order, tables, strict=True))
        return [by_row[row].clone() for row in range(len(pairs))]  # A cached view would keep all the others alive.

    def _turns(self, claims: list[str]) -> list[_Turn]:
        with self._processor_lock:
            before, after = chat_text(self._processor, self.question.replace("{}", _CLAIM)).split(_CLAIM)
            texts = [before + claim + after for claim in claims]
            encoded = self._processor.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        turns = []
        for claim, tokens, offsets in zip(claims, encoded.input_ids, encoded.offset_mapping, strict=True):
            token_starts, token_ends = zip(*offsets, strict=True)
            pools = [range(-1, 0)]  # the last token, after which the model would answer
            for start, end in [(0, len(claim)), *word_spans(claim)]:
                first = bisect_right(token_ends, len(before) + start)
                stop = bisect_left(token_starts, len(before) + end)
                pools.append(range(first - len(tokens), stop - len(tokens)))
            turns.append(_Turn(tokens, pools))
        return turns

    def _read_packed(self, photos: list[Photo], turns: list[_Turn]) -> Iterator[Tensor]:
        turns_of: dict[str, list[_Turn]] = defaultdict(list)
        for photo, turn in zip(photos, turns, strict=True):
            turns_of[photo.key].append(turn)
        distinct = list({photo.key: photo for photo in photos}.values())
        at_once = self._photos_at_once
        photo_states = self._photo_cache.get(
            distinct, attrgetter("key"), self._encode, at_once, prepare=self._preprocessor.resized
        )

        photo_token = self._model.config.image_token_id
        for batch in batched(zip(photo_states, turns_of.values(), strict=True), at_once):
            prefixes = self._prefixes(to_device(torch.stack([states for states, _ in batch]), self.device))
            batch_turns = []
            questions = []  # for each photo, the tokens that follow it in each of its turns
            for _, photo_turns in batch:
                batch_turns += photo_turns
                questions.append([turn.tokens[turn.tokens.index(photo_token) + 1 :] for turn in photo_turns])
            states, token_rows = read_packed(self._decoder, prefixes, questions, _PACK_TOKENS)
            yield _pooled(states, token_rows, batch_turns)

    def _read_singly(self, photos: list[Photo], claims: list[str], turns: list[_Turn]) -> Iterator[Tensor]:
        """Any chat model can do this, but it encodes the photo again for each claim."""
        open_once = lru_cache(1)(Photo.open)
        for photo, claim, turn in zip(photos, claims, turns, strict=True):
            message = self.question.replace("{}", claim)
            with self._processor_lock:
                inputs = captioner_inputs(self._model, self._processor, [open_once(photo)], message)
            states = self._model(**inputs.to(self.device), use_cache=False).last_hidden_state[0]
            yield _pooled(states, [range(len(states))], [turn])

    def _prefixes(self, photo_states: Tensor) -> Tensor:
        """For each photo, the embeddings of the turn's start, up to the end of the photo."""
        embedded = self._decoder.get_input_embeddings()(to_device(self._opening, self.device))
        photo_positions = to_device((self._opening == self._model.config.image_token_id).nonzero()[:, 0], self.device)
        for_each_photo = embedded.expand(len(photo_states), -1, -1)
        return for_each_photo.index_copy(1, photo_positions, photo_states.to(embedded.dtype))

    @cached_property
    def _opening(self) -> Tensor:
        """The tokens of the turn's start, up to the end of the photo."""
        with self._processor_lock:
            # The processor expands the photo to many tokens, while the bare template has one for it.
            expanded = captioner_inputs(self._model, self._processor, [Image.new("RGB", (64, 64))], "?").input_ids[0]
            bare = self._processor.tokenizer(chat_text(self._processor, "?"), add_special_tokens=False).input_ids
        tokens_after_photo = len(bare) - bare.index(self._model.config.image_token_id) - 1
        return expanded[:-tokens_after_photo]

    def _encode(self, resized: list[np.ndarray]) -> Tensor:
        batch = self._preprocessor.normalised(resized, self.device)
        if self._kind in siglip_layers.SMOLVLM:
            return siglip_layers.smolvlm_states(self._model, batch)
        return torch.stack(list(self._model.get_image_features(batch, return_dict=True).pooler_output))


def _pair_key(pair: tuple[Photo, str]) -> str:
    photo, claim = pair
    return f"{photo.key} {claim}"


def _pooled(states: Tensor, token_rows: Sequence[Sequence[int]], turns: list[_Turn]) -> Tensor:
    """The turns' tables, one after another. `token_rows` has the rows of `states` for each turn's last tokens."""
    groups = []
    for rows, turn in zip(token_rows, turns, strict=True):
        for pool in turn.pools:
            groups.append([rows[token] for token in pool])
    return ragged.pooled(states.float(), groups, "mean")


def _harmless(claim: str) -> str:
    """It can neither close the question's quotes nor spell a chat model's special token."""
    without_brackets = re.sub(r"[<>\[\]|]", " ", claim)
    return " ".join(without_brackets.replace('"', "'").split()) if word_spans(claim) else "nothing"
