"""A description written a sentence at a time: draw several next sentences, keep the best, and go on from it."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vqar_reward.captioning.generation import decode, sampling_defaults, stop_tokens, warn_of_cut_captions
from vqar_reward.captioning.prompts import captioner_inputs, is_chat
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_reward.runtime import changing_shapes
from vqar_reward.text.sentences import all_sentences, ends_with_a_stop

MAX_NEW_TOKENS = 96  # room for a paragraph
TEMPERATURE = 0.5  # Warmer samples are false far more often than greedy sentences are.
# The inputs that have a value for each token, and the value that a written token gets.
_PER_TOKEN = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}


def write_by_sentence(
    captioner: Any,
    processor: Any,
    photo: Photo,
    count: int,
    grades_of: Callable[[Photo, list[str]], np.ndarray],
    prompt: str | None,
    image_splitting: bool,
    max_new_tokens: int = MAX_NEW_TOKENS,
    **options: Any,
) -> str:
    """It ends when the captioner does, at `max_new_tokens`, or when none of `count` sentences raises the grade."""
    if not is_chat(captioner, processor):
        raise InputError("by_sentence needs a chat model. This captioner writes one sentence, so leave it out.")
    inputs = _encoded_inputs(captioner, processor, photo, prompt, image_splitting)
    stops = stop_tokens(captioner, processor)
    options = sampling_defaults(captioner) | {"temperature": TEMPERATURE, "do_sample": True, "num_beams": 1} | options
    written: list[int] = []
    best_grade = -np.inf
    while len(written) < max_new_tokens:
        limits = {"num_return_sequences": count, "max_new_tokens": max_new_tokens - len(written)}
        drawn = _next_sentences(captioner, processor, _continued(inputs, written), stops, options | limits)
        sentences = [tokens for tokens in drawn if tokens[-1] in stops or _is_a_sentence(processor.decode(tokens))]
        if not sentences:
            if written:
                break
            warn_of_cut_captions(max_new_tokens, "max_new_tokens")  # A cut sentence is better than no caption.
            sentences = drawn
        grades = grades_of(photo, decode(processor, [written + tokens for tokens in sentences]))
        if grades.max() <= best_grade:
            break
        written = written + sentences[grades.argmax()]
        best_grade = grades.max()
        if written[-1] in stops:
            break
    return decode(processor, [written])[0]


@torch.no_grad()
def _encoded_inputs(
    captioner: Any, processor: Any, photo: Photo, prompt: str | None, image_splitting: bool
) -> dict[str, Any]:
    """`generate`'s inputs, with the photo encoded once for all of its sentences."""
    batch = captioner_inputs(captioner, processor, [photo.open()], prompt, image_splitting)
    inputs = dict(batch.to(captioner.device, captioner.dtype))
    encode = captioner.base_model.get_image_features
    if "mm_encoder_outputs" not in inspect.signature(captioner.forward).parameters:
        return inputs
    photo_inputs = {key: inputs[key] for key in inspect.signature(encode).parameters if key in inputs}
    encoded = encode(**photo_inputs, return_dict=True)
    other_inputs = {key: value for key, value in inputs.items() if "pixel" not in key}
    return other_inputs | {"mm_encoder_outputs": {"image": encoded}}


def _continued(inputs: dict[str, Any], written: list[int]) -> dict[str, Any]:
    continued = dict(inputs)
    for key, value in _PER_TOKEN.items():
        if key in inputs:
            continued[key] = F.pad(inputs[key], (0, len(written)), value=value)
    tokens = inputs["input_ids"]
    continued["input_ids"] = torch.cat([tokens, tokens.new_tensor([written])], dim=1)
    return continued


def _next_sentences(
    captioner: Any, processor: Any, inputs: dict[str, Any], stops: list[int], options: dict[str, Any]
) -> list[list[int]]:
    """Each one's tokens, up to its own end or the limit."""
    start = inputs["input_ids"].shape[1]
    lengths: dict[int, int] = {}  # of the sentences that have ended, by their index

    def has_ended(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        for index, row in enumerate(tokens[:, start:].tolist()):
            if index not in lengths and (row[-1] in stops or _is_a_sentence(processor.decode(row))):
                lengths[index] = len(row)
        return torch.tensor([index in lengths for index in range(len(tokens))], device=tokens.device)

    with changing_shapes(captioner.device):
        rows = captioner.generate(**inputs, **options, stopping_criteria=[has_ended])[:, start:].tolist()
    return [row[: lengths.get(index)] for index, row in enumerate(rows)]


def _is_a_sentence(text: str) -> bool:
    """Its last stop is not that of a list's number, a decimal or an abbreviation, nor inside a quotation."""
    if not ends_with_a_stop(text) or text.rstrip(".")[-1:].isdigit() or text.count('"') % 2:
        return False
    return len(all_sentences(f"{text} The end.")) > len(all_sentences(text)) > 0
