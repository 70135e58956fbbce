"""Fit the packaged weights with which the text tower skips its padding.

    python benchmarks/unpadded.py data vqar_reward/pretrained/unpadded/text_tower.safetensors

The student is the same tower with a LoRA. It learns the plain tower's vectors, and sees no photo and no rating.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm
from transformers import AutoModel, get_linear_schedule_with_warmup

from vqar_reward import VQARReward
from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.labelled_claims import load_claims
from vqar_reward.data.statements import load_statements
from vqar_reward.frozen import siglip_layers
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.frozen.unpadded import BACKBONE, Unpadded
from vqar_reward.reward.alignment import word_prompt
from vqar_reward.runtime import batched
from vqar_reward.text.words import normalise

POSITIONS = 64  # the text tower's context
HELD_OUT = 128  # texts that are not learned from, on which progress is reported
BATCH = 16  # texts in a step
LEAST_SPREAD = 22.0  # A position that holds a token spreads by 25 to 29, and one that only echoes it by under 20.
LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]


def draw_texts(data: Path, words: list[str], count: int) -> list[str]:
    """Of many kinds, and none about a photo on which scorers are compared. A smaller draw begins a larger one."""
    flickr = Flickr8k(data / "flickr8k")
    coco = data / "coco"
    compared = {int(path.stem) for path in (coco / "val2017").iterdir()}
    people = json.loads((coco / "annotations/captions_val2017.json").read_text())["annotations"]
    machines = [row for path in sorted((coco / "results").iterdir()) for row in json.loads(path.read_text())]
    described = load_claims(Path(__file__).parent / "labels/claims.jsonl", coco / "val2017", ["train"])
    statements = load_statements(data / "flickr8k_labels/snli.jsonl", flickr.photos)
    kinds = [  # each with its share of the draw, in per cent
        (30, [text for texts in flickr.split("train").values() for text in texts]),
        (30, [row["caption"] for row in people if row["image_id"] not in compared]),
        (10, [row["caption"] for row in machines if row["image_id"] not in compared]),
        (15, [labelled.claim.text for row in described for labelled in row.claims]),
        (2, [row.caption for row in described]),
        (10, [text for row in statements for text in row.true + row.false]),
        (3, [*words, *map(word_prompt, words)]),
    ]
    # Where all of val2017 is downloaded, no COCO caption is left.
    shares = [share for share, pool in kinds if pool]
    pools = [pool for _, pool in kinds if pool]
    rng = random.Random(0)
    texts: dict[str, None] = {}  # as an ordered set
    while len(texts) < count:
        (pool,) = rng.choices(pools, shares)
        texts[normalise(rng.choice(pool))] = None
    return list(texts)


@torch.no_grad()
def find_min_lengths(tower: Any, teacher: Backbone, tokens: list[int]) -> Tensor:
    """For each position, the shortest length at which it depends on a text's words after the first layer."""
    first, second = tower.encoder.layers[:2]
    rng = random.Random(0)
    min_lengths = torch.full([POSITIONS], POSITIONS)
    for length in reversed(range(1, 41)):  # Later tokens get no position of their own.
        random_texts = teacher.padded([rng.sample(tokens, length) for _ in range(24)])
        states = first(tower.embeddings(random_texts), None)
        spreads = siglip_layers.attention_input(second, states).var(0).sum(1).sqrt()
        min_lengths[spreads > LEAST_SPREAD] = length
    min_lengths[-1] = 0  # The last position is the one that is read.
    return min_lengths


@torch.no_grad()
def mean_stand_ins(tower: Any, tokens: Tensor, is_skipped: Tensor) -> Tensor:
    """Each position's mean keys and values over the texts for which it is not computed."""
    shares = is_skipped / is_skipped.sum(0).clamp(min=1)
    outputs = defaultdict(list)

    def keep_output(module: torch.nn.Module, _inputs: tuple, output: Tensor) -> None:
        outputs[module].append(output)

    watched = []
    for layer in tower.encoder.layers[1:]:
        watched += [layer.self_attn.k_proj, layer.self_attn.v_proj]
    hooks = [module.register_forward_hook(keep_output) for module in watched]
    for batch in tokens.split(BATCH):
        siglip_layers.text_vectors(tower, batch)
    for hook in hooks:
        hook.remove()
    means = [(torch.cat(outputs[module]) * shares[..., None]).sum(0) for module in watched]
    return torch.stack(means).unflatten(0, (-1, 2))


class Lessons:
    """Texts with the plain tower's vectors."""

    def __init__(self, texts: list[str], teacher: Backbone) -> None:
        fitting = {text: row for text, row in zip(texts, teacher.tokenize(texts), strict=True) if len(row) < POSITIONS}
        self.vectors = teacher.texts(list(fitting), "Encoding captions").clone()
        self.tokens = teacher.padded(list(fitting.values()))
        self.lengths = list(map(len, fitting.values()))

    def cosines(self, student: Unpadded, tower: Any, rows: list[int]) -> Tensor:
        vectors = student.text_vectors(tower, self.tokens[rows], [self.lengths[row] for row in rows])
        return F.cosine_similarity(vectors, self.vectors[rows])


def distil(student: Unpadded, tower: Any, lessons: Lessons, epochs: int, rate: float) -> None:
    rng = random.Random(0)
    rows = range(HELD_OUT, len(lessons.lengths))
    batches = [batch for _ in range(epochs) for batch in batched(rng.sample(rows, len(rows)), BATCH)]
    lora_weights = [weight for weight in tower.parameters() if weight.requires_grad]
    learned = [student.stand_ins.requires_grad_(), *lora_weights]
    optimizer = torch.optim.Adam(learned, rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 10, len(batches))

    @torch.no_grad()
    def report() -> None:
        cosines = lessons.cosines(student, tower, list(range(HELD_OUT)))
        tqdm.write(f"Held-out cosine to the plain tower: mean {cosines.mean():.4f}, least {cosines.min():.4f}")

    for step, batch in enumerate(tqdm(batches, "Distilling")):
        if step % 100 == 0:
            report()
        (1 - lessons.cosines(student, tower, batch)).mean().backward()
        torch.nn.utils.clip_grad_norm_(learned, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--texts", type=int, default=3000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    args = parser.parse_args()
    torch.manual_seed(0)

    reward = VQARReward.from_pretrained(device="cpu", dtype="float32", feature_cache="runs/features")
    teacher = reward.backbone
    words = reward.config.vocabulary
    tower = AutoModel.from_pretrained(BACKBONE, revision=teacher.revision).text_model
    lessons = Lessons(draw_texts(args.data, words, args.texts), teacher)

    min_lengths = find_min_lengths(tower, teacher, [row[0] for row in teacher.form_tokens(words)])
    sample = slice(HELD_OUT, 2 * HELD_OUT)
    is_skipped = min_lengths > torch.tensor(lessons.lengths[sample])[:, None]
    student = Unpadded(min_lengths, mean_stand_ins(tower, lessons.tokens[sample], is_skipped))
    computed = student.is_computed(lessons.lengths).sum(1).float().mean()
    print(f"Positions computed for a text: {computed:.1f} of {POSITIONS}")

    # With alpha equal to the rank, the update is the plain product of the two matrices.
    peft.inject_adapter_in_model(peft.LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=LAYERS), tower)
    distil(student, tower, lessons, args.epochs, args.learning_rate)
    # "resting" and "wakes" are the stored names under which `unpadded.adapt` finds these two.
    weights = peft.get_peft_model_state_dict(tower) | {"resting": student.stand_ins.detach()}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.half() for name, tensor in weights.items()} | {"wakes": min_lengths}, args.output)


if __name__ == "__main__":
    main()
