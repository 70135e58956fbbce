"""Tiny random models and a toy world of coloured photos. Nothing here is downloaded."""

import random
import string
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

HAS_TORCHVISION = bool(find_spec("torchvision"))
COLOURS = "red blue green yellow black white".split()
THINGS = "dog cat man woman horse bird".split()
PLACES = "grass beach street snow".split()
WORDS = [*COLOURS, *THINGS, *PLACES, *"a the on in with and is of photo runs sits two there".split(), ".", ","]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {**LAYERS, "image_size": 32, "patch_size": 8}
_BART = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
SIZE = {"height": 32, "width": 32}
CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}there is"
)


def picture(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (2, 3, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((48, 32), Image.Resampling.NEAREST)


def sentence(seed):
    pick = random.Random(seed).choice
    return f"a {pick(COLOURS)} {pick(THINGS)} {pick(['runs', 'sits'])} on the {pick(PLACES)}"


def scene(seed):
    """A bright photo shows a horse, and a dark one a bird."""
    return Image.fromarray(np.asarray(picture(seed)) // 4 + np.uint8(190 * (seed % 2)))


def shown_and_absent(seed):
    return ("horse", "bird") if seed % 2 else ("bird", "horse")


def save_scene(seed, folder):
    scene(seed).save(folder / f"scene-{seed}.png")
    return f"scene-{seed}.png"


def tokenizer(**special):
    pieces = ["<pad>", "<eos>", "<unk>", *WORDS]
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", extra_special_tokens=special
    )


def siglip():
    words = tokenizer()
    text = {"vocab_size": len(words), "max_position_embeddings": 16, "pad_token_id": 0, "eos_token_id": 1}
    config = hf.SiglipConfig(text_config={**LAYERS, **text, "bos_token_id": 1}, vision_config=VISION)
    return hf.SiglipModel(config), hf.SiglipProcessor(hf.SiglipImageProcessorPil(size=SIZE), words)


def bert_tokenizer():
    pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    return hf.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})


def blip():
    """As in the published BLIP, the start token is unknown to the tokenizer and the config's EOS is never written."""
    words = bert_tokenizer()
    text = {"vocab_size": len(words) + 1, "bos_token_id": len(words), "sep_token_id": 3, "eos_token_id": 2}
    traps = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3, "label_smoothing": 0.2}
    config = hf.BlipConfig(
        text_config={**LAYERS, **text, **traps, "encoder_hidden_size": 32, "initializer_range": 0.1},
        vision_config={**VISION, "initializer_range": 0.1},
        initializer_range=0.1,
    )
    return hf.BlipForConditionalGeneration(config), hf.BlipProcessor(hf.BlipImageProcessorPil(size=SIZE), words)


def _llama(words):
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return hf.LlamaConfig(**LAYERS, **ids, vocab_size=len(words), initializer_range=0.1, attention_dropout=0.3)


def smolvlm():
    """As in the published SmolVLM, photos are tiled by default."""
    words = tokenizer()
    edge = {"longest_edge": 32}
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size=edge)
    processor = hf.Idefics3Processor(images, words, image_seq_len=4, chat_template=CHAT_TEMPLATE)
    config = hf.Idefics3Config(
        text_config=_llama(words), vision_config=VISION, image_token_id=processor.image_token_id, pad_token_id=0
    )
    return hf.Idefics3ForConditionalGeneration(config), processor


def llava():
    words = tokenizer(image_token="<image>")
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SIZE)
    processor = hf.LlavaProcessor(images, words, 8, "default", CHAT_TEMPLATE, num_additional_image_tokens=1)
    config = hf.LlavaConfig(
        text_config=_llama(words), vision_config=hf.CLIPVisionConfig(**VISION), image_token_index=words.image_token_id
    )
    return hf.LlavaForConditionalGeneration(config), processor


def blip2():
    """As in the published BLIP-2, a caption ends with an ordinary token, and not with the tokenizer's EOS."""
    words = tokenizer()
    processor = hf.Blip2Processor(hf.BlipImageProcessorPil(size=SIZE), words, num_query_tokens=4)
    ids = {"pad_token_id": 0, "eos_token_id": words.vocab["."], "bos_token_id": 1}
    config = hf.Blip2Config(
        text_config=hf.OPTConfig(**LAYERS, **ids, ffn_dim=64, vocab_size=len(words), init_std=0.1, layerdrop=0.3),
        vision_config={**VISION, "initializer_range": 0.1},
        qformer_config={**LAYERS, "initializer_range": 0.1},
        num_query_tokens=4,
        image_token_index=len(words) - 1,
    )
    return hf.Blip2ForConditionalGeneration(config), processor


def git():
    words = bert_tokenizer()
    ids = {"bos_token_id": words.cls_token_id, "eos_token_id": words.sep_token_id}
    config = hf.GitConfig(vision_config=VISION, **LAYERS, **ids, vocab_size=len(words), initializer_range=0.1)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SIZE)
    return hf.GitForCausalLM(config), hf.GitProcessor(images, words)


def vit_gpt2():
    """As with GPT-2, one token starts, ends and pads a caption."""
    words = tokenizer()
    words.pad_token = words.eos_token
    ids = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 1}
    decoder = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, **ids, vocab_size=len(words), initializer_range=0.2)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**VISION), decoder)
    return hf.VisionEncoderDecoderModel(config), hf.TrOCRProcessor(hf.ViTImageProcessorPil(size=SIZE), words)


def llava_next():
    words, grids = tokenizer(image_token="<image>"), [[32, 64], [64, 32], [64, 64]]
    images = hf.LlavaNextImageProcessorPil(size={"shortest_edge": 32}, crop_size=SIZE, image_grid_pinpoints=grids)
    processor = hf.LlavaNextProcessor(images, words, 8, "default", CHAT_TEMPLATE, num_additional_image_tokens=1)
    config = hf.LlavaNextConfig(
        text_config=_llama(words),
        vision_config=hf.CLIPVisionConfig(**VISION),
        image_token_index=words.image_token_id,
        image_grid_pinpoints=grids,
    )
    return hf.LlavaNextForConditionalGeneration(config), processor


def paligemma():
    """Its prefix attends both ways, and it has no chat template."""
    words = tokenizer(image_token="<image>")
    words.add_special_tokens({"bos_token": "<bos>"})
    processor = hf.PaliGemmaProcessor(hf.SiglipImageProcessorPil(size=SIZE, image_seq_length=16), words)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": words.bos_token_id}
    text = hf.GemmaConfig(**LAYERS, **ids, vocab_size=len(words), num_key_value_heads=1, initializer_range=0.1)
    vision = hf.SiglipVisionConfig(**VISION, vision_use_head=False)
    config = hf.PaliGemmaConfig(
        vision_config=vision, text_config=text, image_token_index=words.image_token_id, projection_dim=32
    )
    model = hf.PaliGemmaForConditionalGeneration(config)
    with torch.no_grad():  # Its processor adds a thousand tokens for places, and captions should still end.
        tied = model.get_output_embeddings().weight
        tied[words.bos_token_id :] *= 0.01
        tied[: words.bos_token_id] *= 4
        tied[:, 0], tied[words.eos_token_id, 0] = 1.0, 2.5  # Every token then raises the odds of the end.
    return model, processor


def gemma3():
    """A photo's tokens attend both ways, a layer sees only a window, and the template writes the start token."""
    words = tokenizer(image_token="<soft>", boi_token="<image>", eoi_token="<seen>")
    words.add_special_tokens({"bos_token": "<bos>"})
    template = "{{ bos_token }}" + CHAT_TEMPLATE
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(size=SIZE), words, template, image_seq_length=4)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "head_dim": 16}
    text = hf.Gemma3TextConfig(**LAYERS, **layers, vocab_size=len(words), num_key_value_heads=1, initializer_range=0.1)
    ids = {f"{name}_token_index": getattr(words, f"{name}_token_id") for name in ("image", "boi", "eoi")}
    config = hf.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4, **ids)
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)  # It starts blind.
    return model, processor


def florence2():
    """An encoder and a decoder. Its decoding settings ask for beams and force a first token."""
    words = tokenizer(image_token="<image>")
    words.add_special_tokens({"bos_token": "<s>"})
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": words.bos_token_id, "decoder_start_token_id": 1}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in _BART.items()}
    text = hf.BartConfig(d_model=32, **sizes, **ids, vocab_size=len(words), init_std=0.2, dropout=0.3)
    stages = {"embed_dim": [32], "num_heads": [2], "num_groups": [2], "patch_prenorm": [False]}
    patches = {"patch_size": [8], "patch_stride": [8], "patch_padding": [0], "window_size": 4, "drop_path_rate": 0.3}
    vision = {**stages, **patches, "depths": [2], "projection_dim": 32, "initializer_range": 0.2}
    config = hf.Florence2Config(text_config=text, vision_config=vision, image_token_id=words.image_token_id)
    model = hf.Florence2ForConditionalGeneration(config)
    model.generation_config.update(num_beams=3, no_repeat_ngram_size=3, forced_bos_token_id=words.bos_token_id)
    images = hf.CLIPImageProcessorPil(size=SIZE, do_center_crop=False, image_seq_length=17)
    return model, hf.Florence2Processor(images, words)


def _qwen(config_class, model_class, processor_class, videos, **vision):
    """Photos take unequal numbers of tokens, positions have three parts, and decoding penalises repeats."""
    marks = {"image_token": "<image>", "video_token": "<video>", "vision_start_token": "<see>"}
    words = tokenizer(**marks, vision_end_token="<seen>")
    ids = {f"{name}_id": getattr(words, f"{name}_id") for name in (*marks, "vision_end_token")}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    text = {**_llama(words).to_diff_dict(), "rope_parameters": rope}
    text.pop("model_type")
    vision |= {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    model = model_class(config_class(text_config=text, vision_config=vision | {"patch_size": 8}, **ids))
    model.generation_config.update(repetition_penalty=1.5, do_sample=True, top_k=1)
    images = hf.Qwen2VLImageProcessorPil(patch_size=8, size={"shortest_edge": 16**2, "longest_edge": 64**2})
    template = CHAT_TEMPLATE.replace("<image>", "<see><image><seen>")
    if HAS_TORCHVISION:
        return model, processor_class(images, words, videos(), template)
    with mock.patch.object(processor_class, "check_argument_for_proper_class"):  # No caption needs a video.
        return model, processor_class(images, words, None, template)


def qwen2_5_vl():
    classes = hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLForConditionalGeneration, hf.Qwen2_5_VLProcessor
    return _qwen(*classes, hf.Qwen2VLVideoProcessor, fullatt_block_indexes=[1], window_size=32)


def qwen3_vl():
    classes = hf.Qwen3VLConfig, hf.Qwen3VLForConditionalGeneration, hf.Qwen3VLProcessor
    return _qwen(*classes, hf.Qwen3VLVideoProcessor, deepstack_visual_indexes=[0], num_position_embeddings=16)


FAST_PATHS = [blip, blip2, git, vit_gpt2, smolvlm, llava]
QWEN = [qwen2_5_vl, qwen3_vl]
GENERAL = [llava_next, paligemma, florence2, *QWEN]
CAPTIONERS = FAST_PATHS + GENERAL


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**VISION)), hf.ViTImageProcessorPil(size=SIZE)


def bert():
    pieces = dict.fromkeys([*sorted(bert_tokenizer().vocab, key=bert_tokenizer().vocab.get), *string.ascii_lowercase])
    words = hf.BertTokenizer(vocab={piece: index for index, piece in enumerate([*pieces, "unused"])})
    return hf.BertForPreTraining(hf.BertConfig(**LAYERS, vocab_size=len(words))), words


def make(family):
    torch.manual_seed(0)
    model, processor = family()
    return model.eval(), processor


def save(family, folder):
    if family in QWEN and not HAS_TORCHVISION:
        pytest.skip("Qwen's processors need torchvision to be saved and loaded.")
    for part in make(family):
        part.save_pretrained(folder)
    return folder
