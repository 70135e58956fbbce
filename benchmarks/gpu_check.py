"""Check the package on a CUDA GPU, with random weights at real shapes and no downloads.

    python benchmarks/gpu_check.py

It fails unless scores equal the CPU's and PPO trains in bfloat16 and float16. Then it measures both speed ratios.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import rl_speed
import scoring_speed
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
        found = VQARReward.from_pretrained(folder / "reward", dtype=dtype)(*pairs)
        gap = (found.members.mean(1) - expected.members.mean(1)).abs().max()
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="Try this script on any device, with small sizes.")
    rehearse = parser.parse_args().rehearse
    if DEVICE.type != "cuda" and not rehearse:
        raise SystemExit("torch finds no CUDA device. Install a CUDA build of it, or pass --rehearse.")
    # float16's loss scale skips the first steps, until it has fallen far enough.
    layers, steps, photos, pairs, repeats = (1, 2, 1, 8, 1) if rehearse else (12, 16, 8, 512, 5)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rl_speed.prepare(folder, max(2 * steps, photos * (repeats + 1)), layers)
        check_scores(folder)
        for dtype in (torch.bfloat16, torch.float16):
            in_new_process(check_training, folder, dtype, steps)
        scoring_speed.compare(folder / "reward", folder / "pairs", pairs, repeats)
        rl_speed.compare(folder, photos, repeats, fast_dtype(DEVICE))


if __name__ == "__main__":
    main()
