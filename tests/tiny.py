"""Tiny random models and a toy world of coloured photos. Nothing here is downloaded."""

import random
import string

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

COLOURS = "red blue green yellow black white".split()
THINGS = "dog cat man woman horse bird".split()
PLACES = "grass beach street snow".split()
WORDS = [*COLOURS, *THINGS, *PLACES, *"a the on in with and is of photo runs sits two there".split(), ".", ","]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {**LAYERS, "image_size": 32, "patch_size": 8}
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
    words = tokenizer()
    processor = hf.Blip2Processor(hf.BlipImageProcessorPil(size=SIZE), words, num_query_tokens=4)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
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
    words = tokenizer()
    ids = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    decoder = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, **ids, vocab_size=len(words), initializer_range=0.2)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**VISION), decoder)
    return hf.VisionEncoderDecoderModel(config), hf.TrOCRProcessor(hf.ViTImageProcessorPil(size=SIZE), words)


CAPTIONERS = [blip, blip2, git, vit_gpt2, smolvlm, llava]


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
    for part in make(family):
        part.save_pretrained(folder)
    return folder
