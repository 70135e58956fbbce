"""What a captioner is shown with a photo."""

import math
from pathlib import Path
from typing import Any

from PIL import Image

from vqar_reward.data.images import FULL_SIZE
from vqar_reward.errors import InputError
from vqar_reward.files import read_json

CHAT_PROMPT = "Describe this image in one short sentence."
# The published BLIP captioners were trained behind these words. Without them, their first token is noise.
BLIP_PREFIX = "a picture of"
MAX_NEW_TOKENS = 32  # room for one sentence
MAX_PIXELS = 1024**2  # for a model that takes a photo at its own size. A phone's would be over 15,000 tokens.
_PUBLISHED_BLIP = 30524, 30522  # its vocabulary and its start token, which a BLIP built from a BERT does not have
# A tuned captioner's prompt is kept in its tokenizer's config, the one file that adapters and whole models both have.
_RECORD = "caption_prompt"
# Models with no chat template that read a task: its usual words, and how the processor wants them.
_TASKS = {"paligemma": ("caption en", "<image>{}"), "florence2": ("<CAPTION>", "{}")}
# These scale every photo to one size. Others may cut it into as many tiles as it has room for.
_ONE_SIZE = "blip blip-2 florence2 git idefics3 llava paligemma smolvlm vision-encoder-decoder".split()
# Photos of unequal size can take unequal numbers of tokens, and every caption must start in the last column.
_PADDED = {"return_tensors": "pt", "padding": True, "padding_side": "left"}


def is_chat(model: Any, processor: Any) -> bool:
    return model.config.model_type != "blip" and bool(getattr(processor, "chat_template", None))


def prompt_for(model: Any, processor: Any, prompt: str | None) -> str:
    """`prompt` if there is one, even an empty one, and otherwise what the captioner was trained behind."""
    if prompt is not None:
        return prompt
    if (recorded := recorded_prompt(processor)) is not None:
        return recorded
    text_config = model.config.get_text_config()
    is_blip = model.config.model_type == "blip"
    is_published = is_blip and (text_config.vocab_size, text_config.bos_token_id) == _PUBLISHED_BLIP
    return BLIP_PREFIX if is_published else ""


def recorded_prompt(processor: Any) -> str | None:
    """The prompt that a captioner was tuned with, which is empty unless it was recorded; or None if it is untuned."""
    tokenizer = processor.tokenizer
    was_tuned = Path(tokenizer.name_or_path, "training_args.bin").exists()  # `Trainer` saves that with a model.
    return tokenizer.init_kwargs.get(_RECORD, "" if was_tuned else None)


def record_prompt(model: Any, processor: Any, prompt: str) -> None:
    """Have it saved with the processor, for the families whose own `generate` is given one."""
    if model.config.model_type == "blip" or is_chat(model, processor):
        processor.tokenizer.init_kwargs[_RECORD] = prompt


def resumed_prompt(checkpoint: str | Path, prompt: str | None) -> str:
    """The prompt that a run began with. One that kept no record had no prefix but what `prompt` gives."""
    began_with = read_json(Path(checkpoint, "tokenizer_config.json")).get(_RECORD, prompt or "")
    if prompt not in (None, began_with):
        raise InputError(f"{checkpoint} began with the prompt {began_with!r}. Resume with that, or with no --prompt.")
    return began_with


def chat_text(processor: Any, message: str, with_photo: bool = True) -> str:
    """The user's turn and the start of the model's, in the model's own template."""
    messages = [_user_turn(message, with_photo)]
    return processor.apply_chat_template(messages, add_generation_prompt=True, **without_thinking(processor))


def without_thinking(processor: Any) -> dict[str, bool]:
    """The template's options. A model that thinks would spend a caption's tokens on its reasoning."""
    return {"enable_thinking": False} if "enable_thinking" in str(processor.chat_template) else {}


def space_before_reply(processor: Any) -> str:
    """SmolVLM's turn starts "Assistant:" and goes on after a space, which belongs to its first token."""
    opening = chat_text(processor, "?")
    messages = [_user_turn("?"), {"role": "assistant", "content": [{"type": "text", "text": "Reply"}]}]
    whole = processor.apply_chat_template(messages, **without_thinking(processor))
    return " " if whole.startswith(f"{opening} Reply") else ""


def _user_turn(message: str, with_photo: bool = True) -> dict[str, Any]:
    content = [{"type": "image"}] if with_photo else []
    content.append({"type": "text", "text": message})
    return {"role": "user", "content": content}


def tiling(processor: Any, image_splitting: bool) -> dict[str, Any]:
    """Settings for the image processor. Tiles show SmolVLM small details, and cost it up to 17 times as much."""
    image_processor = processor.image_processor
    if hasattr(image_processor, "merge_size") and not image_splitting:  # Qwen-VL's kind, whose `size` is in pixels.
        size = {edge: min(image_processor.size[edge], MAX_PIXELS) for edge in ("shortest_edge", "longest_edge")}
        return {"size": size}
    if not hasattr(image_processor, "do_image_splitting"):
        return {}
    settings: dict[str, Any] = {"do_image_splitting": image_splitting}
    if not image_splitting and hasattr(image_processor, "max_image_size"):
        settings["size"] = dict(image_processor.max_image_size)  # The whole photo is one tile.
    return settings


def needed_side(model: Any, processor: Any, image_splitting: bool) -> int:
    """A photo whose shorter side has this many pixels gives the model all that it can see of it."""
    if model.config.model_type in _ONE_SIZE and not image_splitting:
        size = tiling(processor, image_splitting).get("size") or processor.image_processor.size
        return max(filter(None, dict(size).values()))
    is_qwens_kind = hasattr(processor.image_processor, "merge_size")
    return math.isqrt(MAX_PIXELS) if is_qwens_kind and not image_splitting else FULL_SIZE


def captioner_inputs(
    model: Any, processor: Any, pictures: list[Image.Image], prompt: str | None, image_splitting: bool = False
) -> Any:
    """`prompt` is the user's message for a chat model, the task for PaliGemma or Florence-2, and a prefix for BLIP."""
    kind = model.config.model_type
    count = len(pictures)
    prompt = prompt_for(model, processor, prompt)
    if kind in _TASKS:
        default, layout = _TASKS[kind]
        inputs = processor(text=[layout.format(prompt or default)] * count, images=pictures, **_PADDED)
        inputs.pop("labels", None)
        return inputs
    if is_chat(model, processor):
        return chat_inputs(processor, pictures, [chat_text(processor, prompt or CHAT_PROMPT)] * count, image_splitting)
    if not prompt:
        return processor.image_processor(pictures, return_tensors="pt")
    if kind in ("git", "vision-encoder-decoder"):
        raise InputError(f"'{kind}' takes no prompt here. Pass its own output to `rerank`.")
    return processor(images=pictures, text=[prompt] * count, return_tensors="pt")


def chat_inputs(
    processor: Any, pictures: list[Image.Image], turns: list[str], image_splitting: bool = False, **options: Any
) -> Any:
    """`turns` are as `chat_text` writes them."""
    start_token = processor.tokenizer.bos_token
    if start_token and turns[0].startswith(start_token):  # Gemma's template writes it, and its tokenizer would too.
        options["add_special_tokens"] = False
    nested = [[picture] for picture in pictures]
    return processor(text=turns, images=nested, **_PADDED | options, **tiling(processor, image_splitting))
