"""Best-of-N beams on Flickr8k: the top beam, and the beams that cosine and the reward choose.

    python benchmarks/reranking.py data/flickr8k runs/small-blip

The weight of the captioner's log-probability is chosen on the tuning photos, and the table is of the dev photos.
Each change from that search's own top beam has a 95% interval from a paired bootstrap over photos.
"""

import argparse
from typing import Any

import numpy as np
import torch
from captioners import Similarity
from tqdm.auto import tqdm
from transformers.modeling_outputs import BaseModelOutput

from vqar_reward import VQARReward
from vqar_reward.captioning.generation import generate
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.cli.options import print_table
from vqar_reward.data.photo_sets import Example, load_photo_set
from vqar_reward.report.document import show
from vqar_reward.runtime import batched, fast_dtype
from vqar_reward.stats.intervals import mean_interval
from vqar_reward.text.cider import cider
from vqar_trainers.captioners import adapt

WEIGHTS = (0, 1, 2, 4, 8, 16)


class Beams:
    """Each photo's beams, as arrays of (photos, count)."""

    def __init__(self, captioner: Any, reward: VQARReward, examples: list[Example], count: int) -> None:
        texts, log_probs, kind = [], [], reward.device.type
        with torch.autocast(kind, torch.bfloat16, enabled=fast_dtype(reward.device) == torch.bfloat16):
            for batch in batched(tqdm([example.photo for example in examples], f"{count} beams"), 8):
                states = BaseModelOutput(captioner.encode(batch))
                # Every search would encode the photos again, so hand `generate` the cached states.
                captioner.stock.vision_model.forward = lambda states=states, **_: states
                written = generate(captioner.stock, captioner.processor, batch, count, None)
                del captioner.stock.vision_model.forward
                texts, log_probs = texts + written[0], log_probs + written[1]
        photos = [example.photo for example in examples for _ in range(count)]
        columns = texts, log_probs, reward.logits(photos, texts, progress=True), reward.baseline().logits(photos, texts)
        self.texts, self.log_probs, self.logits, self.cosines = (np.reshape(c, (-1, count)) for c in columns)

    def best(self, merits: np.ndarray) -> list[str]:
        return self.texts[np.arange(len(merits)), merits.argmax(1)].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flickr8k")
    parser.add_argument("blip")
    parser.add_argument("--beams", type=int, nargs="*", default=[1, 2, 4, 8, 16])
    parser.add_argument("--model", help="The reward. By default the packaged one.")
    parser.add_argument("--feature-cache", default="runs/features")
    args = parser.parse_args()

    reward = VQARReward.from_pretrained(args.model, feature_cache=args.feature_cache)
    model, processor = load_captioner(args.blip)
    captioner = adapt(model.to(reward.device).requires_grad_(False), processor, feature_cache=args.feature_cache)
    tune, dev = (list(load_photo_set(args.flickr8k, split)) for split in ("tune", "dev"))

    beams, references = Beams(captioner, reward, tune, 8), [example.captions for example in tune]
    trials = {w: cider(beams.best(beams.logits + w * beams.log_probs), references).mean() for w in WEIGHTS}
    weight = max(trials, key=trials.get)
    print("CIDEr on the tuning photos, by weight:", {w: show(value) for w, value in trials.items()})
    print(
        "Top beam and cosine:",
        *(show(cider(beams.best(m), references).mean()) for m in (beams.log_probs, beams.cosines)),
    )

    references = [example.captions for example in dev]
    for count in args.beams:
        beams = Beams(captioner, reward, dev, count)
        merits = {"top beam": beams.log_probs, "cosine": beams.cosines, "reward": beams.logits}
        merits[f"reward + {weight} log-prob"] = beams.logits + weight * beams.log_probs
        chosen = {name: beams.best(values) for name, values in merits.items()}
        print(f"\n{count} beams, {len(dev)} dev photos")
        for title, measure in (
            ("CIDEr", lambda texts: cider(texts, references)),
            ("Similarity", Similarity(references)),
        ):
            values = {name: measure(texts) for name, texts in chosen.items()}
            print_table(
                {
                    name: {title: show(float(own.mean()))}
                    | {f"less {rival}": show(mean_interval(own - values[rival])) for rival in ("top beam", "cosine")}
                    for name, own in values.items()
                }
            )


if __name__ == "__main__":
    main()
