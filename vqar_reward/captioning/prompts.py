"""What a captioner is shown with a photo."""

from typing import Any

from PIL import Image

from vqar_reward.errors import InputError

CHAT_PROMPT = "Describe this image in one short sentence."
MAX_NEW_TOKENS = 32
# Models with no chat template that read a task: its usual words, and how the processor wants them.
_TASKS = {"paligemma": ("caption en", "<image>{}"), "florence2": ("<CAPTION>", "{}")}


def is_chat(model: Any, processor: Any) -> bool:
    return model.config.model_type != "blip" and bool(getattr(processor, "chat_template", None))


def chat_text(processor: Any, message: str, with_photo: bool = True) -> str:
    """The user's turn and the start of the model's, in the model's own template."""
    content = [{"type": "image"}] * with_photo + [{"type": "text", "text": message}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def tiling(processor: Any, image_splitting: bool) -> dict[str, Any]:
    """Settings for the image processor. Tiles show SmolVLM small details, and cost it up to 17 times as much."""
    images = processor.image_processor
    if not hasattr(images, "do_image_splitting"):
        return {}
    whole = {} if image_splitting or not hasattr(images, "max_image_size") else {"size": dict(images.max_image_size)}
    return {"do_image_splitting": image_splitting} | whole


def captioner_inputs(
    model: Any, processor: Any, pictures: list[Image.Image], prompt: str | None, image_splitting: bool = False
) -> Any:
    """`prompt` is the user's message for a chat model, the task for PaliGemma or Florence-2, and a prefix for BLIP."""
    kind, count = model.config.model_type, len(pictures)
    # Photos of unequal size can take unequal numbers of tokens, and every caption must start in the last column.
    options = {"return_tensors": "pt", "padding": True, "padding_side": "left"}
    if kind in _TASKS:
        default, layout = _TASKS[kind]
        inputs = processor(text=[layout.format(prompt or default)] * count, images=pictures, **options)
        inputs.pop("labels", None)
        return inputs
    if is_chat(model, processor):
        texts, nested = [chat_text(processor, prompt or CHAT_PROMPT)] * count, [[picture] for picture in pictures]
        return processor(text=texts, images=nested, **options, **tiling(processor, image_splitting))
    if not prompt:
        return processor.image_processor(pictures, return_tensors="pt")
    if kind in ("git", "vision-encoder-decoder"):
        raise InputError(f"'{kind}' takes no prompt here. Pass its own output to `rerank`.")
    return processor(images=pictures, text=[prompt] * count, return_tensors="pt")
