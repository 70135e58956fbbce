"""A stock `BlipForConditionalGeneration`, started from a pretrained ViT and BERT."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoTokenizer,
    BertForPreTraining,
    BertTokenizer,
    BlipConfig,
    BlipForConditionalGeneration,
    BlipImageProcessorPil,
    BlipProcessor,
    ViTForImageClassification,
)

from vqar_reward.errors import InputError, loading
from vqar_reward.runtime import PLAIN_KERNELS

_SHAPE = (  # the settings that BLIP's config takes over from the ViT's and from the BERT's
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
    "layer_norm_eps",
    "hidden_act",
)
_VIT_TO_BLIP = {
    r"^embeddings\.cls_token": "embeddings.class_embedding",
    r"^embeddings\.position_embeddings": "embeddings.position_embedding",
    r"^embeddings\.patch_embeddings\.projection": "embeddings.patch_embedding",
    r"^layernorm": "post_layernorm",
    r"^layers": "encoder.layers",
    r"attention\.o_proj": "self_attn.projection",
    r"attention\.q_proj": "self_attn.qkv",
    r"layernorm_before": "layer_norm1",
    r"layernorm_after": "layer_norm2",
}


def build_blip(
    vit_name: str, bert_name: str, decoder_layers: int, captions: Iterable[str]
) -> tuple[BlipForConditionalGeneration, BlipProcessor]:
    """Only the cross-attention is new. The vocabulary is cut to what `captions` use, plus single characters."""
    vit = _load(ViTForImageClassification, vit_name).vit
    bert = _load(BertForPreTraining, bert_name)
    if not 1 <= decoder_layers <= bert.config.num_hidden_layers:
        raise InputError(f"--decoder_layers must be from 1 to {bert.config.num_hidden_layers}, got {decoder_layers}.")
    with loading("tokenizer", bert_name):
        bert_tokenizer = AutoTokenizer.from_pretrained(bert_name)
    with loading("image processor", vit_name):
        vit_processor = AutoImageProcessor.from_pretrained(vit_name)

    used = {token for row in bert_tokenizer(list(captions))["input_ids"] for token in row}
    letters = {index for piece, index in bert_tokenizer.get_vocab().items() if re.fullmatch(r"(##)?[!-~]", piece)}
    kept = sorted(used | letters | set(bert_tokenizer.all_special_ids))
    tokenizer = BertTokenizer(
        vocab={piece: index for index, piece in enumerate(bert_tokenizer.convert_ids_to_tokens(kept))},
        do_lower_case=bert_tokenizer.do_lower_case,
        clean_up_tokenization_spaces=True,
    )
    vision_config = {key: getattr(vit.config, key) for key in (*_SHAPE, "image_size", "patch_size")}
    text_config = {key: getattr(bert.config, key) for key in (*_SHAPE, "max_position_embeddings")}
    text_config |= {
        "num_hidden_layers": decoder_layers,
        "hidden_dropout_prob": bert.config.hidden_dropout_prob,
        "vocab_size": len(kept),
        "bos_token_id": tokenizer.cls_token_id,
        "eos_token_id": tokenizer.sep_token_id,
        "sep_token_id": tokenizer.sep_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    config = BlipConfig(vision_config=vision_config, text_config=text_config)
    model = BlipForConditionalGeneration(config)
    model.vision_model.load_state_dict(_vision_weights(vit.state_dict()))
    fresh = model.text_decoder.state_dict()
    pretrained = _text_weights(bert.state_dict(), kept)
    weights = {name: fresh[name] if "crossattention" in name else pretrained[name] for name in fresh}
    model.text_decoder.load_state_dict(weights)
    size = {"height": vit.config.image_size, "width": vit.config.image_size}
    image_processor = BlipImageProcessorPil(
        size=size,
        image_mean=vit_processor.image_mean,
        image_std=vit_processor.image_std,
        resample=vit_processor.resample,
    )
    return model, BlipProcessor(image_processor, tokenizer)


def _load(model_class: type, name: str) -> ViTForImageClassification | BertForPreTraining:
    expected = model_class.config_class.model_type  # type: ignore[attr-defined]
    with loading("model", name):
        model_type = AutoConfig.from_pretrained(name).model_type
        if model_type != expected:
            raise InputError(f"{name} is a '{model_type}' model. Name a '{expected}' checkpoint here.")
        return model_class.from_pretrained(name, dtype=torch.float32, **PLAIN_KERNELS)  # type: ignore[attr-defined]


def _vision_weights(vit: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, weight in vit.items():
        if "k_proj" in name or "v_proj" in name:
            continue
        if "q_proj" in name:  # BLIP has one matrix for all three.
            weight = torch.cat([vit[name.replace("q_proj", part)] for part in ("q_proj", "k_proj", "v_proj")])
        for pattern, replacement in _VIT_TO_BLIP.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = weight
    return weights


def _text_weights(bert: dict[str, Tensor], kept: list[int]) -> dict[str, Tensor]:
    weights = dict(bert)
    # BLIP has no segment embeddings, and BERT adds the first one at every position.
    positions = "bert.embeddings.position_embeddings.weight"
    weights[positions] = bert[positions] + bert["bert.embeddings.token_type_embeddings.weight"][0]
    by_token = (
        "bert.embeddings.word_embeddings.weight",
        "cls.predictions.bias",
        "cls.predictions.decoder.weight",
        "cls.predictions.decoder.bias",
    )
    for name in by_token:
        weights[name] = bert[name][kept]
    return weights
