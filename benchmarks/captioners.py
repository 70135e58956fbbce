"""Greedy captions of Flickr8k's dev photos, from a starting captioner and from those tuned from it.

    python benchmarks/captioners.py data/flickr8k runs/small-blip runs/ppo

Each change from the first captioner has a 95% interval from a paired bootstrap over photos. Similarity shares no
weights with the reward: it is a sentence encoder's mean cosine between a caption and the photo's reference captions.
"""

import argparse

import numpy as np
import torch
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

from vqar_reward import VQARReward
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.cli.options import print_table
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example, load_photo_set
from vqar_reward.report.document import show
from vqar_reward.runtime import choose_device, fast_dtype
from vqar_reward.stats.intervals import mean_interval
from vqar_reward.text.cider import cider
from vqar_reward.text.health import diversity, is_cut_off, repeats_a_phrase
from vqar_reward.text.words import normalise, words
from vqar_trainers.captioners import adapt

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def greedy_captions(name: str, photos: list[Photo], feature_cache: str) -> list[str]:
    device, (model, processor) = choose_device(None), load_captioner(name)
    captioner = adapt(model.to(device).requires_grad_(False), processor, feature_cache=feature_cache)
    with torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16):
        return captioner.caption(photos)


class Similarity:
    def __init__(self, references: list[list[str]]) -> None:
        self._tokenizer, self._model = (
            AutoTokenizer.from_pretrained(SENTENCE_ENCODER),
            AutoModel.from_pretrained(SENTENCE_ENCODER),
        )
        self._references = torch.stack([self._encode(texts).mean(0) for texts in references])

    def __call__(self, captions: list[str]) -> np.ndarray:
        return (self._encode(captions) * self._references).sum(1).numpy()

    @torch.no_grad()
    def _encode(self, texts: list[str]) -> torch.Tensor:
        tokens = self._tokenizer([normalise(text) for text in texts], padding=True, return_tensors="pt")
        return F.normalize((self._model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1))


def measure(
    captions: list[str], examples: list[Example], reward: VQARReward, similarity: Similarity
) -> dict[str, np.ndarray]:
    logits = reward.logits([example.photo for example in examples], captions, progress=True)
    by_photo = {
        "reward": logits,
        "CIDEr": cider(captions, [example.captions for example in examples]),
        "similarity": similarity(captions),
        "words": [len(words(caption)) for caption in captions],
        "repeats a phrase": [repeats_a_phrase(caption) for caption in captions],
        "cut off": [is_cut_off(caption) for caption in captions],
    }
    return {name: np.array(values, dtype=float) for name, values in by_photo.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flickr8k")
    parser.add_argument("captioners", nargs="+")
    parser.add_argument("--split", default="dev", help="Use `tune` while choosing settings.")
    parser.add_argument("--model", help="The reward. By default the packaged one.")
    parser.add_argument("--feature-cache", default="runs/features")
    args = parser.parse_args()

    examples = list(load_photo_set(args.flickr8k, args.split))
    photos = [example.photo for example in examples]
    reward = VQARReward.from_pretrained(args.model, feature_cache=args.feature_cache)
    similarity = Similarity([example.captions for example in examples])
    captions = {name: greedy_captions(name, photos, args.feature_cache) for name in args.captioners}
    figures = {name: measure(written, examples, reward, similarity) for name, written in captions.items()}

    start, *tuned = args.captioners
    print(f"{len(examples)} {args.split} photos")
    print_table(
        {
            key: {name: show(figures[name][key].mean()) for name in figures}
            | {f"{name} less {start}": show(mean_interval(figures[name][key] - before)) for name in tuned}
            for key, before in figures[start].items()
        }
    )
    print("Distinct word pairs:", {name: show(diversity(written)) for name, written in captions.items()})
    for at in range(8):
        print(f"\n{photos[at].name}", *(f"  {name}: {captions[name][at]}" for name in captions), sep="\n")


if __name__ == "__main__":
    main()
