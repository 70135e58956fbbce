"""What a captioner is shown with a photo."""

from typing import Any

from PIL import Image

from vqar_reward.errors import InputError

CHAT_PROMPT = "Describe this image in one short sentence."


def is_chat(model: Any, processor: Any) -> bool:
    return model.config.model_type != "blip" and bool(getattr(processor, "chat_template", None))


def chat_text(processor: Any, message: str, with_photo: bool = True) -> str:
    """The user's turn and the start of the model's, in the model's own template."""
    content = [{"type": "image"}] * with_photo + [{"type": "text", "text": message}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def whole_photo(processor: Any) -> dict[str, Any]:
    """The image processor's settings under which it makes no tiles, which cost SmolVLM 17 times as much."""
    images = processor.image_processor
    if not getattr(images, "do_image_splitting", False):
        return {}
    return {"do_image_splitting": False, "size": dict(images.max_image_size)}


def captioner_inputs(model: Any, processor: Any, pictures: list[Image.Image], prompt: str | None) -> Any:
    """`prompt` is the user's message for a chat model, and a text prefix for BLIP."""
    if is_chat(model, processor):
        texts, nested = [chat_text(processor, prompt or CHAT_PROMPT)] * len(pictures), [[p] for p in pictures]
        return processor(text=texts, images=nested, return_tensors="pt", **whole_photo(processor))
    if not prompt:
        return processor.image_processor(pictures, return_tensors="pt")
    if model.config.model_type not in ("blip", "blip-2"):
        raise InputError(f"'{model.config.model_type}' takes no prompt here. Pass its own output to `rerank`.")
    return processor(images=pictures, text=[prompt] * len(pictures), return_tensors="pt")
