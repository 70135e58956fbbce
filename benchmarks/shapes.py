"""Random weights at the shapes of BLIP-base and SigLIP 2 base, and made-up pairs. They cost what real ones do."""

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
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.scorers.vqar.stored import PACKAGED

_KNOWN_WORDS = VQARConfig.from_pretrained(PACKAGED).vocabulary
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def _vocabulary(special: list[str], size: int) -> dict[str, int]:
    pieces = dict.fromkeys([*special, *_KNOWN_WORDS, *map("".join, islice(product(_LETTERS, repeat=4), size))])
    return {piece: index for index, piece in enumerate(islice(pieces, size))}


def save_blip(folder: Path, text: dict[str, Any], vision: dict[str, Any]) -> Path:
    """BLIP-base but for the given settings. It never stops, so each caption is as long as it may be."""
    tokenizer = hf.BertTokenizer(vocab=_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], 30_522))
    config = hf.BlipConfig(
        text_config={"num_attention_heads": 12, "sep_token_id": tokenizer.sep_token_id, **text},
        vision_config={"initializer_range": 0.02, **vision},
    )
    torch.manual_seed(0)
    model, side = hf.BlipForConditionalGeneration(config), config.vision_config.image_size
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
    config, backbone = hf.SiglipConfig(text_config=text, vision_config=vision), folder / "siglip"
    torch.manual_seed(0)
    hf.SiglipModel(config).save_pretrained(backbone)
    side = config.vision_config.image_size
    images = hf.SiglipImageProcessorPil(size={"height": side, "width": side})
    hf.SiglipProcessor(images, tokenizer).save_pretrained(backbone)
    VQARReward.from_pretrained(backbone=str(backbone), backbone_revision=None, device="cpu").save_pretrained(folder)
    return folder


def photo_files(folder: Path, size: tuple[int, int] = (640, 480)) -> Iterator[Path]:
    """JPEG files, each unlike the others."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in count():
        blobs = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
        Image.fromarray(blobs).resize(size).save(path := folder / f"{seed}.jpg")
        yield path


def captions() -> Iterator[str]:
    """Twelve words each, as in an average caption."""
    for seed in count():
        yield " ".join(random.Random(seed).sample(_KNOWN_WORDS, 12))
