"""Captions from a captioner's own `generate`."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from transformers import BertTokenizer

from vqar_reward.captioning.prompts import BLIP_PREFIX, MAX_NEW_TOKENS, captioner_inputs, recorded_prompt
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_reward.runtime import changing_shapes
from vqar_reward.text.spacing import rejoined

logger = logging.getLogger(__name__)

_USUAL_PREFIXES = BLIP_PREFIX, "a photography of"  # The second is what BLIP's model card shows.
# For each sampling setting: the value up to which it is nearly greedy, and transformers' own default.
_NEARLY_GREEDY = {"top_k": (1, 50), "top_p": (0.05, 1.0), "temperature": (0.2, 1.0)}


def generate(
    captioner: Any,
    processor: Any,
    photos: Sequence[Photo],
    count: int,
    prompt: str | None,
    image_splitting: bool = False,
    **options: Any,
) -> tuple[list[str], list[float]]:
    """`count` captions for each photo from the captioner's own `generate`, and their mean log-probabilities."""
    if "max_length" not in options:
        options = {"max_new_tokens": MAX_NEW_TOKENS} | options
    written, log_probs = generate_tokens(captioner, processor, photos, count, prompt, image_splitting, **options)
    if written.shape[1] == options.get("max_new_tokens"):
        ends = written.new_tensor([*processor.tokenizer.all_special_ids, *stop_tokens(captioner, processor)])
        if not torch.isin(written[:, -1], ends).all():
            warn_of_cut_captions(written.shape[1], "max_new_tokens")
    return decode(processor, written), log_probs.tolist()


def generate_tokens(
    captioner: Any,
    processor: Any,
    photos: Sequence[Photo],
    count: int,
    prompt: str | None,
    image_splitting: bool,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same as tokens, without the prompt."""
    inputs = captioner_inputs(captioner, processor, [photo.open() for photo in photos], prompt, image_splitting)
    defaults: dict[str, Any] = {"num_beams": count, "do_sample": False}
    if options.get("do_sample", False):
        defaults["num_beams"] = 1
        defaults |= sampling_defaults(captioner)
    options = defaults | options | {"num_return_sequences": count, "return_dict_in_generate": True}
    options["output_scores" if options["num_beams"] > 1 else "output_logits"] = True
    with changing_shapes(captioner.device):
        output = captioner.generate(**inputs.to(captioner.device, captioner.dtype), **options)

    # Captioners differ in how much of the prompt they return. A BLIP puts in one token and takes off another.
    if options["num_beams"] > 1:
        return output.sequences[:, -output.beam_indices.shape[1] :], output.sequences_scores
    written = output.sequences[:, -len(output.logits) :]
    return written, _mean_log_probs(written, torch.stack(output.logits, 1), stop_tokens(captioner, processor))


def sampling_defaults(captioner: Any) -> dict[str, Any]:
    """Qwen-VL's own settings make sampling nearly greedy, and so every candidate the same. These undo just that."""
    defaults = {}
    for name, (greedy_limit, default) in _NEARLY_GREEDY.items():
        value = getattr(captioner.generation_config, name) or 0
        if 0 < value <= greedy_limit:
            defaults[name] = default
    return defaults


def stop_tokens(captioner: Any, processor: Any) -> list[int]:
    """The first is the one that written captions end with."""
    if captioner.config.model_type == "blip":
        return [captioner.config.text_config.sep_token_id]  # BLIP never writes its config's EOS.
    writer = captioner.language_model if captioner.config.model_type == "blip-2" else captioner
    configured = writer.generation_config.eos_token_id
    configured_stops = configured if isinstance(configured, list) else [configured]
    stops = [*configured_stops, processor.tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(stops) if token is not None]


@cache  # Once for each limit, and not for every batch.
def warn_of_cut_captions(limit: int, option: str) -> None:
    logger.warning("Some captions reached the limit of %d tokens and were cut. `%s` raises it.", limit, option)


def read_generated(
    generated: Any, processor: Any, prompt_length: int | None, prompt: str | None
) -> tuple[list[str], list[float] | None]:
    """Captions, and the beams' log-probabilities if they are there, from what `generate` returned or from text."""
    sequences = getattr(generated, "sequences", generated)
    log_probs = getattr(generated, "sequences_scores", None)
    if not isinstance(sequences, torch.Tensor):
        texts = [sequences] if isinstance(sequences, str) else list(sequences)
        return _without_prefix(texts, processor, prompt), None
    if processor is None:
        raise InputError("These candidates are token ids. Pass the captioner's `processor` to decode them.")
    if prompt_length is None and getattr(processor, "chat_template", None):
        raise InputError("A chat model's output starts with its prompt. Pass prompt_length=inputs.input_ids.shape[1].")
    texts = decode(processor, sequences[:, prompt_length:])
    captions = texts if prompt_length else _without_prefix(texts, processor, prompt)
    return captions, None if log_probs is None else log_probs.tolist()


def _without_prefix(texts: list[str], processor: Any, prompt: str | None) -> list[str]:
    """A BLIP returns its prefix with each caption. Words that only some of the texts start with are their own."""
    if prompt is None and processor is not None:
        prompt = recorded_prompt(processor) if type(processor).__name__ == "BlipProcessor" else ""
    if prompt and processor is not None:  # As the tokenizer spells it.
        (prompt,) = decode(processor, [processor.tokenizer(prompt, add_special_tokens=False).input_ids])
    prefixes = _USUAL_PREFIXES if prompt is None else [prompt]
    for prefix in prefixes:
        if prefix and all(f"{text} ".startswith(f"{prefix} ") for text in texts):
            return [text.removeprefix(prefix).lstrip() for text in texts]
    return texts


def decode(processor: Any, sequences: torch.Tensor | list[list[int]]) -> list[str]:
    texts = [text.strip() for text in processor.batch_decode(sequences, skip_special_tokens=True)]
    is_wordpiece = isinstance(getattr(processor, "tokenizer", processor), BertTokenizer)
    return list(map(rejoined, texts)) if is_wordpiece else texts


def _mean_log_probs(tokens: torch.Tensor, logits: torch.Tensor, stops: list[int]) -> torch.Tensor:
    """Over a caption's tokens, up to and including the one that stops it."""
    is_stop = torch.isin(tokens, tokens.new_tensor(stops))
    earlier_stops = is_stop.cumsum(1) - is_stop.long()
    inside = earlier_stops == 0
    log_probs = logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    return (log_probs * inside).sum(1) / inside.sum(1)
