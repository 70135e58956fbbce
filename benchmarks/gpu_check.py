"""Check the package on a CUDA GPU, with random weights at real shapes and no downloads.

    python benchmarks/gpu_check.py

It fails unless scores and claims equal the CPU's, and PPO trains on captions and on paragraphs. Then it measures speed.
"""

import argparse
import math
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import rl_speed
import scoring_speed
import shapes
import torch
from timing import DEVICE, in_new_process

from vqar_reward import VQARReward
from vqar_reward.runtime import fast_dtype

# Random weights push scores toward 0, where any two agree, so compare logits. 0.04 is at most 0.01 of probability.
TOLERANCE = 0.04


def check_scores(folder: Path) -> None:
    pairs = scoring_speed.Workload(folder / "pairs").new(16, 4)
    expected = VQARReward.from_pretrained(folder / "reward", device="cpu", dtype="float32")(*pairs)
    assert expected.faithfulness.std() > 2 * TOLERANCE, "The pairs score too much alike to test anything."
    for dtype in ("float32", "bfloat16", "float16"):
        output = VQARReward.from_pretrained(folder / "reward", dtype=dtype)(*pairs)
        gap = (output.members.cpu().mean(1) - expected.members.mean(1)).abs().max()
        print(f"Logits in {dtype} on {DEVICE} differ from the CPU's float32 by {gap:.1e} at most.")
        assert gap < TOLERANCE


def check_training(folder: Path, dtype: torch.dtype, steps: int) -> None:
    trainer = rl_speed.make_trainer(rl_speed.PPO, folder, 2, steps, dtype, logging_steps=1, learning_rate=1e-4)
    weight = trainer.model.text_decoder.bert.encoder.layer[0].crossattention.self.query.weight
    before = weight.detach().clone()
    trainer.train()
    log = [entry for entry in trainer.state.log_history if "kl" in entry]
    print(f"PPO in {dtype}: KL at each step {np.round([entry['kl'] for entry in log], 3)}")
    assert all(math.isfinite(entry["loss"]) and entry["ignored_captions"] == 0 for entry in log)
    assert abs(log[0]["kl"]) < 0.01, "The policy and the reference model disagree before any step."
    assert weight.isfinite().all() and not weight.equal(before), "No step changed the weights."


def check_claims(folder: Path) -> None:
    photo = next((folder / "photos").iterdir())
    caption = " ".join(f"{text.capitalize()}." for text in islice(shapes.captions(), 4))

    def claim_logits(device: str | torch.device) -> list[float]:
        strict = VQARReward.from_pretrained(folder / "strict", dtype="float32", device=device)
        return [verdict.logit for verdict in strict.verdicts(photo, caption)[0]]

    expected = claim_logits("cpu")
    gap = np.abs(np.subtract(claim_logits(DEVICE), expected)).max()
    spread = np.std(expected)
    print(f"Claims' logits on {DEVICE} differ from the CPU's by {gap:.1e} at most, and by {spread:.1e} among claims.")
    assert gap < spread / 10  # Random weights score all claims much alike, so a fixed tolerance could not fail.


def check_paragraphs(folder: Path, dtype: torch.dtype) -> None:
    trainer = rl_speed.make_trainer(rl_speed.PPO, folder, 2, 3, dtype, True, logging_steps=1, learning_rate=1e-3)
    photos = [example.photo for example in trainer.train_dataset][:2]
    with trainer.accelerator.autocast(), torch.no_grad():
        samples = trainer.captioner.sample(photos, 8, 96, 1.0)
        teacher_forced, _ = trainer.captioner.log_probs(photos, samples.tokens)
        gap = (teacher_forced - samples.log_probs)[samples.mask].abs().mean()
    trainer.train()
    kl = [entry["kl"] for entry in trainer.state.log_history if "kl" in entry]
    print(f"Paragraphs: sampled and teacher-forced log-probabilities differ by {gap:.1e}. KL {np.round(kl, 3)}")
    assert gap < 0.05 and abs(kl[0]) < 0.01 and math.isfinite(kl[-1]) and kl[-1] != 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="Try this script on any device, with small sizes.")
    rehearse = parser.parse_args().rehearse
    if DEVICE.type != "cuda" and not rehearse:
        raise SystemExit("torch finds no CUDA device. Install a CUDA build of it, or pass --rehearse.")
    layers = 1 if rehearse else 12
    steps = 2 if rehearse else 16  # float16's loss scale skips the first steps, until it has fallen far enough.
    photos = 1 if rehearse else 8
    pairs = 8 if rehearse else 512
    repeats = 1 if rehearse else 5
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rl_speed.prepare(folder, max(2 * steps, photos * (repeats + 1)), layers)
        rl_speed.prepare_paragraphs(folder, 1 if rehearse else None)
        check_scores(folder)
        check_claims(folder)
        in_new_process(check_paragraphs, folder, fast_dtype(DEVICE))
        for dtype in (torch.bfloat16, torch.float16):
            in_new_process(check_training, folder, dtype, steps)
        scoring_speed.compare(folder / "reward", folder / "pairs", pairs, repeats)
        rl_speed.compare(folder, photos, repeats, fast_dtype(DEVICE))
        rl_speed.compare(folder, photos, repeats, fast_dtype(DEVICE), paragraphs=True)


if __name__ == "__main__":
    main()
