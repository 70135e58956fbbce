"""Judge captions of Flickr8k's photos by their reference captions, with nothing that a reward shares."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from vqar_reward.cache import FeatureCache
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.cli.options import print_table
from vqar_reward.data.photo_sets import Example, load_photo_set
from vqar_reward.report.document import show
from vqar_reward.runtime import choose_device, fast_dtype
from vqar_reward.stats.intervals import mean_interval
from vqar_reward.text.cider import cider
from vqar_reward.text.health import repeats_a_phrase
from vqar_reward.text.words import normalise, words
from vqar_trainers.captioners import Captioner, adapt

NLI_MODEL = "cross-encoder/nli-MiniLM2-L6-H768"
FEATURES = "runs/features"


def parser_for(doc: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flickr8k")
    parser.add_argument("--split", default="dev", help="Use `tune` while choosing settings.")
    parser.add_argument("--photos", type=int, help="By default all of the split.")
    return parser


def examples_of(args: argparse.Namespace) -> list[Example]:
    return list(islice(load_photo_set(args.flickr8k, args.split), args.photos))


@contextmanager
def captioning(name: str) -> Iterator[Captioner]:
    device, (model, processor) = choose_device(None), load_captioner(name)
    with torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16):
        yield adapt(model.to(device).requires_grad_(False), processor, feature_cache=FEATURES)


class Entailment:
    """Whether a photo's reference captions, read as one text, entail a caption."""

    def __init__(self) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(NLI_MODEL)
        self._model = AutoModelForSequenceClassification.from_pretrained(NLI_MODEL)
        self._cache = FeatureCache(NLI_MODEL, FEATURES)

    def __call__(self, captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        premises = [" ".join(map(_sentence, texts)) for texts in references]
        pairs = list(zip(premises, map(_sentence, captions), strict=True))
        logits = torch.stack(self._cache.get(pairs, repr, self._logits, 8, "Judging"))
        return (logits.argmax(1) == self._model.config.label2id["entailment"]).numpy()

    @torch.no_grad()
    def _logits(self, pairs: list[tuple[str, str]]) -> torch.Tensor:
        return self._model(**self._tokenizer(pairs, padding=True, return_tensors="pt")).logits


def print_comparison(captions: Mapping[str, list[str]], examples: list[Example], rivals: Sequence[str]) -> None:
    """Each row's means, then its lead over each rival above it, with a 95% interval that is paired by photo."""
    references, entailment = [example.captions for example in examples], Entailment()
    figures = {
        name: {
            "CIDEr": cider(texts, references),
            "entailed": entailment(texts, references).astype(float),
            "words": np.array([len(words(text)) for text in texts], float),
            "repeats a phrase": np.array(list(map(repeats_a_phrase, texts)), float),
        }
        for name, texts in captions.items()
    }
    rows: dict[str, dict[str, str]] = {}
    for name, own in figures.items():
        above = [rival for rival in rivals if rival in rows]
        rows[name] = {key: show(values.mean()) for key, values in own.items()}
        for rival in above:
            rows[f"{name} less {rival}"] = {key: show(mean_interval(own[key] - figures[rival][key])) for key in own}
    print(f"{len(examples)} photos")
    print_table(rows)
    for at, example in enumerate(examples[:3]):
        print(f"\n{example.photo.name}", *(f"  {name}: {captions[name][at]}" for name in captions), sep="\n")


def _sentence(text: str) -> str:
    """Captioners differ in case and stops, which should not sway the judge."""
    return f"{normalise(text).capitalize()}."
