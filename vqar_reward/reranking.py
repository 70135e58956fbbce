"""Generate several captions for each photo, and keep the one that the reward likes best."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
from PIL import Image
from scipy.special import expit

from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError

if TYPE_CHECKING:
    from vqar_reward.reward import VQARReward

CHAT_PROMPT = "Describe this image in one short sentence."
LIKELIHOOD_WEIGHT = 0.0


class Candidate(TypedDict):
    index: int  # among the photo's captions, as they were given
    caption: str
    score: float
    log_prob: float | None  # the captioner's, for each token


class Choice(TypedDict):
    caption: str | None  # None where no candidate reaches the threshold
    score: float
    candidates: list[Candidate]  # best first


def generate(
    captioner: Any, processor: Any, photos: Sequence[Photo], count: int, prompt: str | None, **options: Any
) -> tuple[list[str], list[float]]:
    """`count` captions for each photo from the captioner's own `generate`, and their mean log-probabilities."""
    inputs = _inputs(captioner, processor, [photo.open() for photo in photos], prompt)
    sample = options.get("do_sample", False)
    defaults = {"num_beams": 1 if sample else count, "max_new_tokens": 32, "do_sample": False}
    options = defaults | options | {"num_return_sequences": count, "return_dict_in_generate": True}
    options["output_scores" if options["num_beams"] > 1 else "output_logits"] = True
    output = captioner.generate(**inputs.to(captioner.device, captioner.dtype), **options)

    # Captioners differ in how much of the prompt they return. A BLIP puts in one token and takes off another.
    if options["num_beams"] > 1:
        written = output.sequences[:, -output.beam_indices.shape[1] :]
        log_probs = output.sequences_scores
    else:
        written = output.sequences[:, -len(output.logits) :]
        log_probs = _mean_log_probs(written, torch.stack(output.logits, 1), processor.tokenizer.all_special_ids)
    return decode(processor, written), log_probs.tolist()


def read_generated(generated: Any, processor: Any, prompt_length: int | None) -> tuple[list[str], list[float] | None]:
    """Captions, and the beams' log-probabilities if they are there, from what `generate` returned or from text."""
    sequences, log_probs = getattr(generated, "sequences", generated), getattr(generated, "sequences_scores", None)
    if not isinstance(sequences, torch.Tensor):
        return [sequences] if isinstance(sequences, str) else list(sequences), None
    if processor is None:
        raise InputError("These candidates are token ids. Pass the captioner's `processor` to decode them.")
    if prompt_length is None and getattr(processor, "chat_template", None):
        raise InputError("A chat model's output starts with its prompt. Pass prompt_length=inputs.input_ids.shape[1].")
    return decode(processor, sequences[:, prompt_length:]), None if log_probs is None else log_probs.tolist()


def decode(processor: Any, sequences: torch.Tensor) -> list[str]:
    return [text.strip() for text in processor.batch_decode(sequences, skip_special_tokens=True)]


def choose(
    reward: "VQARReward",
    photos: Sequence[Photo],
    captions: Sequence[str],
    log_probs: Sequence[float] | None,
    likelihood_weight: float,
    threshold: float | None,
) -> list[Choice]:
    """`captions` hold an equal share for each photo, in photo order. The order is by logit + weight * log_prob."""
    if not photos and not captions:
        return []
    if not photos or not captions or len(captions) % len(photos):
        raise InputError(f"{len(captions)} captions cannot be divided evenly among {len(photos)} photos.")
    if likelihood_weight and log_probs is None:
        raise InputError(
            "likelihood_weight needs the beams' scores. Pass `generate` "
            "return_dict_in_generate=True and output_scores=True, or use `best_captions`."
        )
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"The threshold is a probability from 0 to 1, got {threshold}.")
    count = len(captions) // len(photos)
    logits = reward.logits([photo for photo in photos for _ in range(count)], captions)
    merits = logits + likelihood_weight * np.array(log_probs) if likelihood_weight else logits

    choices: list[Choice] = []
    for first in range(0, len(captions), count):
        ranked: list[Candidate] = [
            {
                "index": at,
                "caption": captions[first + at],
                "score": float(expit(logits[first + at])),
                "log_prob": None if log_probs is None else log_probs[first + at],
            }
            for at in np.argsort(-merits[first : first + count], kind="stable").tolist()
        ]
        passing = [row for row in ranked if row["score"] >= (threshold or 0)]
        best = (passing or ranked)[0]
        choices.append({"caption": best["caption"] if passing else None, "score": best["score"], "candidates": ranked})
    return choices


def _inputs(captioner: Any, processor: Any, pictures: list[Image.Image], prompt: str | None) -> Any:
    if captioner.config.model_type != "blip" and getattr(processor, "chat_template", None):
        content = [{"type": "image"}, {"type": "text", "text": prompt or CHAT_PROMPT}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        whole = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
        nested = [[picture] for picture in pictures]
        return processor(text=[text] * len(pictures), images=nested, return_tensors="pt", **whole)
    if not prompt:
        return processor.image_processor(pictures, return_tensors="pt")
    if captioner.config.model_type not in ("blip", "blip-2"):
        raise InputError(f"'{captioner.config.model_type}' takes no prompt here. Pass its own output to `rerank`.")
    return processor(images=pictures, text=[prompt] * len(pictures), return_tensors="pt")


def _mean_log_probs(tokens: torch.Tensor, logits: torch.Tensor, special: list[int]) -> torch.Tensor:
    """Over a caption's words and the special token that ends it."""
    ends = torch.isin(tokens, tokens.new_tensor(special))
    inside = ends.cumsum(1) - ends.long() == 0
    return (logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0] * inside).sum(1) / inside.sum(1)
