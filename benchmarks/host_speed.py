"""PPO steps a second when the host sets the pace, as it does beside a GPU, for this checkout and an earlier commit.

    python benchmarks/host_speed.py 8d1fc8f

The models take photos at their real sizes, but are one narrow layer deep, with random weights. So the time goes on
decoding and resizing photos, on text, and on starting operations. A step is a strict rollout of 64 captions.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers as hf

ROOT = Path(__file__).parents[1]
SIZES = {"640 x 480": (640, 480), "12 megapixels": (4000, 3000)}
PHOTOS_IN_A_STEP = 8
WARM_UP_STEPS = 4
TIMED_STEPS = 8
WORKERS = 2  # as in the recipes. An earlier commit may ignore them.
LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
WORDS = [f"{start}{end}" for start in "b d f g l m n p r s".split() for end in "ack ell ing ock ump ash ide".split()]


class Stopwatch(hf.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def tokenizer(*special: str) -> Any:
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return hf.BertTokenizer(vocab=vocabulary, eos_token="[SEP]", extra_special_tokens=list(special))


def vision(side: int) -> dict[str, Any]:
    return LAYERS | {"image_size": side, "patch_size": side // 8, "initializer_range": 0.02}


def captioner() -> tuple[Any, Any]:
    """It never stops, so each caption has 16 words."""
    words = tokenizer()
    text = {"vocab_size": len(words), "bos_token_id": words.cls_token_id, "sep_token_id": words.sep_token_id}
    model = hf.BlipForConditionalGeneration(hf.BlipConfig(text_config=LAYERS | text, vision_config=vision(384)))
    model.text_decoder.get_output_embeddings().bias.data[words.sep_token_id] = -1e3
    return model, hf.BlipProcessor(hf.BlipImageProcessorPil(size={"height": 384, "width": 384}), words)


def strict_reward(folder: Path) -> Any:
    from vqar_reward import VQARReward

    words = tokenizer()
    text = {"vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 3, "bos_token_id": 2}
    hf.SiglipModel(hf.SiglipConfig(text_config=LAYERS | text, vision_config=vision(224))).save_pretrained(folder / "b")
    hf.SiglipProcessor(hf.SiglipImageProcessorPil(size={"height": 224, "width": 224}), words).save_pretrained(
        folder / "b"
    )

    edge = {"longest_edge": 512}
    template = (
        "{% for part in messages[-1].content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    )
    images = hf.Idefics3ImageProcessorPil(size=edge, max_image_size=edge)
    processor = hf.Idefics3Processor(images, tokenizer(), image_seq_len=16, chat_template=template)
    decoder = hf.LlamaConfig(**LAYERS, vocab_size=len(processor.tokenizer), pad_token_id=0)
    ids = {"image_token_id": processor.image_token_id, "pad_token_id": 0}
    verifier = hf.Idefics3ForConditionalGeneration(
        hf.Idefics3Config(text_config=decoder, vision_config=vision(512), **ids)
    )
    verifier.save_pretrained(folder / "v")
    processor.save_pretrained(folder / "v")

    frozen = {"backbone": str(folder / "b"), "width": 32, "verifier": str(folder / "v"), "verifier_width": 64}
    # Each commit ignores the switch that it does not know, and so has the strict reward that it tunes on.
    parts = {"reads_words": True, "has_grade": True, "form_size": 16, "vocabulary": WORDS, "nouns": len(WORDS)}
    return VQARReward(VQARReward.config_class(**frozen, **parts)).eval()


def steps_a_second(photos: Path) -> float:
    """By whichever commit is first on this process's path."""
    from vqar_trainers import PPOConfig, PPOTrainer, load_photo_set

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        reward = strict_reward(Path(folder)).by_claims().as_trl_reward()
        args = PPOConfig(
            folder,
            per_device_train_batch_size=PHOTOS_IN_A_STEP,
            num_iterations=1,
            max_completion_length=16,
            max_steps=WARM_UP_STEPS + TIMED_STEPS,
            dataloader_num_workers=WORKERS,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
        )
        model, processor = captioner()
        stopwatch = Stopwatch()
        PPOTrainer(model, reward, args, load_photo_set(photos), processor, callbacks=[stopwatch]).train(None)
    return TIMED_STEPS / (stopwatch.ends[-1] - stopwatch.ends[WARM_UP_STEPS - 1])


def on_commit(checkout: Path, photos: Path) -> float:
    with tempfile.TemporaryDirectory() as path:
        Path(path, "vqar_reward").symlink_to(checkout / "vqar_reward")
        Path(path, "vqar_trainers").symlink_to(checkout / "trainers")
        words = [sys.executable, __file__, "--measure", str(photos)]
        output = subprocess.check_output(words, env=os.environ | {"PYTHONPATH": path}, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", nargs="?")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(steps_a_second(args.measure))
        return
    from shapes import photo_files

    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder, "earlier")
        subprocess.run(["git", "clone", "--quiet", "--shared", ROOT, earlier], check=True)
        subprocess.run(["git", "-C", earlier, "checkout", "--quiet", args.commit], check=True)
        for name, size in SIZES.items():
            photos = Path(folder, name)
            steps = WARM_UP_STEPS + TIMED_STEPS + 2 * WORKERS  # Workers run ahead, and must be busy to the end.
            list(islice(photo_files(photos, size), PHOTOS_IN_A_STEP * steps))
            before, now = (on_commit(checkout, photos) for checkout in (earlier, ROOT))
            print(f"{name}: {now:.2f} steps a second, against {before:.2f}, which is {now / before:.1f} times as many.")


if __name__ == "__main__":
    main()
