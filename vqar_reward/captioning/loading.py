"""The one loader of captioners."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    TrOCRProcessor,
)
from transformers.utils import has_file

from vqar_reward.errors import InputError, import_extra, loading
from vqar_reward.runtime import PLAIN_KERNELS

DEFAULT_CAPTIONER = "Salesforce/blip-image-captioning-large"


def load_captioner(name: str, revision: str | None = None, dtype: Any = "float32", **options: Any) -> tuple[Any, Any]:
    """The stock model and its processor. A LoRA adapter comes on its base model. `options` go to the model's loader."""
    hub = {key: options[key] for key in ("cache_dir", "local_files_only", "token") if key in options}
    with loading("captioner", name):
        model, loading_info = AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, dtype=dtype, output_loading_info=True, **PLAIN_KERNELS | options
        )
        if missing := loading_info["missing_keys"]:
            raise InputError(f"{name} lacks weights such as {min(missing)}. Use a captioning checkpoint.")
        return model, load_processor(model, name, revision, **hub)


def in_four_bits(dtype: Any, device: torch.device, kept: Sequence[str]) -> dict[str, Any]:
    """Options for `load_captioner`. The modules named in `kept` stay as they are: rounding costs them the most."""
    import_extra("bitsandbytes", "quantised", "A model in 4 bits")
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype="bfloat16" if dtype == "auto" else dtype,
        llm_int8_skip_modules=list(kept),
    )
    return {"quantization_config": config, "device_map": {"": device}}


def load_processor(model: Any, name: str, revision: str | None, **hub: Any) -> Any:
    for adapter in getattr(model, "peft_config", {}).values():
        if not has_file(name, "processor_config.json", revision, **hub):  # An adapter need not come with one.
            name = adapter.base_model_name_or_path
            revision = adapter.revision
    if model.config.model_type != "vision-encoder-decoder":
        return AutoProcessor.from_pretrained(name, revision=revision, **hub)
    # Most of these checkpoints store the two parts and no processor class. TrOCR's only joins them.
    image_processor = AutoImageProcessor.from_pretrained(name, revision=revision, **hub)
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, **hub)
    return TrOCRProcessor(image_processor, tokenizer)
