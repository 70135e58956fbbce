"""Random weights at the shapes of BLIP-base, SmolVLM and SigLIP 2, and made-up pairs. They cost what real ones do."""

import random
from collections.abc import Iterator
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from vqar_reward import VQARReward
from vqar_reward.reward.checkpoint import PACKAGED
from vqar_reward.reward.config import VQARConfig

_KNOWN_WORDS = VQARConfig.from_pretrained(PACKAGED).vocabulary
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_SMOLVLM = {"256M": (576, 1536, 30, 9), "500M": (960, 2560, 32, 15)}  # width, inner width, layers and heads
# About as many tokens as the published template has.
_CHAT_TEMPLATE = (
    "user : {% for part in messages[-1].content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance> an answer : "
)


def _vocabulary(special: list[str], size: int) -> dict[str, int]:
    made_up = map("".join, islice(product(_LETTERS, repeat=4), size))
    pieces = dict.fromkeys([*special, *_KNOWN_WORDS, *made_up])
    return {piece: index for index, piece in enumerate(islice(pieces, size))}


def save_blip(folder: Path, text: dict[str, Any], vision: dict[str, Any]) -> Path:
    """BLIP-base but for the given settings. It never stops, so each caption is as long as it may be."""
    tokenizer = hf.BertTokenizer(vocab=_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], 30_522))
    config = hf.BlipConfig(
        text_config={"num_attention_heads": 12, "sep_token_id": tokenizer.sep_token_id, **text},
        vision_config={"initializer_range": 0.02, **vision},
    )
    torch.manual_seed(0)
    model = hf.BlipForConditionalGeneration(config)
    side = config.vision_config.image_size
    model.text_decoder.get_output_embeddings().bias.data[tokenizer.sep_token_id] = -1e3
    model.save_pretrained(folder)
    hf.BlipProcessor(hf.BlipImageProcessorPil(size={"height": side, "width": side}), tokenizer).save_pretrained(folder)
    return folder


def save_reward(folder: Path, text: dict[str, Any], vision: dict[str, Any]) -> Path:
    """The packaged head, on a backbone that is SigLIP 2 base but for the given settings."""
    text = {"vocab_size": 256_000, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1, **text}
    core = Tokenizer(models.WordLevel(_vocabulary(["<pad>", "<eos>", "<unk>"], text["vocab_size"]), "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
    config = hf.SiglipConfig(text_config=text, vision_config=vision)
    backbone = folder / "siglip"
    torch.manual_seed(0)
    hf.SiglipModel(config).save_pretrained(backbone)
    side = config.vision_config.image_size
    images = hf.SiglipImageProcessorPil(size={"height": side, "width": side})
    hf.SiglipProcessor(images, tokenizer).save_pretrained(backbone)
    VQARReward.from_pretrained(backbone=str(backbone), backbone_revision=None, device="cpu").save_pretrained(folder)
    return folder


def save_smolvlm(folder: Path, size: str, layers: int | None = None) -> Path:
    """SmolVLM of "256M" or "500M", or a shallower one. With so many tokens to choose from, it hardly ever stops."""
    special = ["<pad>", "<eos>", "<unk>", "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    core = Tokenizer(models.WordLevel(_vocabulary(special, 49_280), "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
    tokenizer.add_special_tokens({"additional_special_tokens": special[3:]})
    edge = {"longest_edge": 512}
    images = hf.Idefics3ImageProcessorPil(size=edge, max_image_size=edge, do_image_splitting=False)
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=_CHAT_TEMPLATE)
    width, inner, depth, heads = _SMOLVLM[size]
    text = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers or depth}
    text |= {"num_attention_heads": heads, "num_key_value_heads": heads // 3}
    vision = {"hidden_size": 768, "num_hidden_layers": layers or 12, "num_attention_heads": 12, "patch_size": 16}
    config = hf.Idefics3Config(
        text_config=hf.LlamaConfig(**text, vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1),
        vision_config=vision | {"image_size": 512},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        scale_factor=4,
    )
    torch.manual_seed(0)
    hf.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_strict(folder: Path, fast: Path, layers: int | None = None) -> Path:
    """The packaged strict reward, on the backbone that `save_reward` put in `fast` and a verifier of its shape."""
    frozen = {"backbone": str(fast / "siglip"), "verifier": str(save_smolvlm(folder / "smolvlm", "500M", layers))}
    reward = VQARReward.from_pretrained("strict", device="cpu")
    reward.config.update(frozen | {"backbone_revision": None, "verifier_revision": None})
    reward.save_pretrained(folder)
    return folder


def photo_files(folder: Path, size: tuple[int, int] = (640, 480)) -> Iterator[Path]:
    """JPEG files, each unlike the others."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in count():
        blobs = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
        path = folder / f"{seed}.jpg"
        Image.fromarray(blobs).resize(size).save(path)
        yield path


def captions() -> Iterator[str]:
    """Twelve words each, as in an average caption."""
    for seed in count():
        yield " ".join(random.Random(seed).sample(_KNOWN_WORDS, 12))
