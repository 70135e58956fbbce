"""Does a verifier catch a captioner's own mistakes? On labelled claims about COCO's test photos.

    python benchmarks/claims.py data/coco/val2017 data/coco_labels/claims.jsonl benchmarks/labels/claims.jsonl

Each figure has cosine and the verifier's plain Yes beside it. `--only` picks parts, and `--split dev` is for choosing.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from vqar_reward import ClaimVerifier, VQARReward, load_claims
from vqar_reward.claims.splitting import Claim
from vqar_reward.claims.verdicts import Verdict, shares
from vqar_reward.cli.options import print_table
from vqar_reward.data.images import Photo
from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.evaluation.claim_accuracy import judged_claims, on_claims, unseen_by
from vqar_reward.frozen.verifier import Verifier
from vqar_reward.report.document import show
from vqar_reward.stats import metrics
from vqar_reward.stats.corrected import corrected_count
from vqar_reward.stats.intervals import compare, mean_interval
from vqar_reward.text.words import normalise

Rows = Iterator[tuple[str, dict]]
GROUPS = {
    "Sampled descriptions": "smolvlm_256m_sample",
    "Greedy descriptions": "smolvlm_256m_greedy",
    "One-liners": "blip",
}
# BLIP-large wrote these without its prefix. The form critic has met only the first two in training.
JUNK = """
    arafed araffe ##trusted ##vante ##ailing ##cosure ##derss ##tucket ##lding ##boln fluxter detectorry hectaress
    cheatedter peatter agonye ulricher fentoned toxint 23858d0
""".split()


class PlainYes(ClaimVerifier):
    """The whole verifier's Yes against its No, with nothing fitted."""

    fingerprint = "yes"

    def __init__(self, strict: VQARReward) -> None:
        name = strict.config.verifier
        asking = {"question": strict.config.verifier_question, "depth": 1}
        self._verifier = Verifier(name, None, strict.device, **strict.verifier.options, **asking)
        model = AutoModelForImageTextToText.from_pretrained(name)
        tokenizer = AutoTokenizer.from_pretrained(name)
        yes, no = model.lm_head.weight[tokenizer([" Yes", " No"], add_special_tokens=False).input_ids, :][:, 0].float()
        self._norm = model.get_decoder().norm.float()
        self._direction = yes - no

    @torch.no_grad()
    def verify(self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False) -> list:
        found = []
        for photo, own in zip(photos, claims, strict=True):
            states = self._verifier.read([photo] * len(own), [normalise(claim.text) for claim in own])
            logits = (self._norm(states.claims.chunk(2, dim=1)[0]) @ self._direction).tolist()
            found.append(list(map(Verdict, own, logits)))
        return found

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        """The sum of 2p - 1 over the claims."""
        return np.array([sum(2 * one.score - 1 for one in own) for own in self.verdicts(photos, captions)], np.float32)


class Benchmark:
    def __init__(self, strict: VQARReward, fast: VQARReward, captions: list[LabelledCaption]) -> None:
        self.strict = strict
        self.fast = fast
        self.captions = [one for one in captions if one.source != "padded"]

    @cached_property
    def yes(self) -> PlainYes:
        return PlainYes(self.strict)

    @cached_property
    def scorers(self) -> dict[str, Callable[[list[Photo], list[str]], np.ndarray]]:
        return {
            "strict grade": self.strict.grades,
            "strict score": self.strict.logits,
            "fast grade": self.fast.grades,
            "fast score": self.fast.logits,
            "cosine": self.fast.baseline().logits,
        }

    def of_source(self, start: str) -> list[LabelledCaption]:
        return [one for one in self.captions if one.source.startswith(start)]

    def claims(self) -> Rows:
        for name, source in (GROUPS | {"All": ""}).items():
            table, plain = (judged_claims(one, self.of_source(source)) for one in (self.strict, self.yes))
            table["cosine"] = self.fast.baseline().logits(table.photo, table.text)
            auc = compare(metrics.auc, {"auc": plain.logit.to_numpy()}, plain.true.to_numpy(float), plain.key)["auc"]
            yield name, on_claims(table) | {"yes_auc": auc, "yes_bias": (plain.score - plain.true).mean()}

    def junk(self) -> Rows:
        """One of BLIP's own junk words goes at the start of a true one-liner, or anywhere in it."""
        rng = random.Random(0)
        sound = list({one.photo.key: one for one in self.of_source("blip") if one.claims[0].label == "true"}.values())
        for name, anywhere in {"Junk at the start loses": False, "Junk anywhere loses": True}.items():
            damaged = []
            for text in (one.caption.split() for one in sound):
                at = rng.randint(0, len(text)) if anywhere else 0
                damaged.append(
                    " ".join([*text[:at], rng.choice(JUNK), *text[at + (not anywhere and text[0] == "a") :]])
                )
            yield self._wins(name, sound, [one.caption for one in sound], damaged)

    def coverage(self) -> Rows:
        """Draw photos from these, and label a random fifth of their claims. The truth is the mean over them all."""
        captions = self.of_source("smolvlm")
        rng = np.random.default_rng(0)
        keys = sorted({one.photo.key for one in captions})
        rows = [[at for at, one in enumerate(captions) if one.photo.key == key][:3] for key in keys]
        false = [np.array([claim.label == "false" for claim in one.claims], float) for one in captions]
        truth = np.mean([false[at].sum() for own in rows for at in own])
        for name, verifier in {"strict": self.strict, "Yes": self.yes}.items():
            verdicts = verifier.verify(
                [one.photo for one in captions], [[c.claim for c in one.claims] for one in captions]
            )
            predicted = [shares(own)[:, 1] for own in verdicts]
            found = defaultdict(list)
            for _ in range(200):
                photos, drawn = zip(
                    *((n, at) for n, row in enumerate(rng.choice(len(rows), len(rows))) for at in rows[row]),
                    strict=True,
                )
                labels = [np.where(rng.random(len(false[at])) < 0.2, false[at], np.nan) for at in drawn]
                found["corrected"].append(corrected_count([predicted[at] for at in drawn], labels, photos))
                found["alone"].append(mean_interval(np.array([predicted[at].sum() for at in drawn]), photos))
            for how, intervals in found.items():
                value, low, high = np.transpose(intervals)
                covers = ((low <= truth) & (truth <= high)).mean()
                yield (
                    f"{name}, {how}",
                    {"truth": truth, "estimate": value.mean(), "width": (high - low).mean(), "covers": covers},
                )

    def _wins(self, name: str, own: list[LabelledCaption], first: list[str], second: list[str]) -> tuple[str, dict]:
        photos = [one.photo for one in own]
        won = {scorer: of(photos, first) > of(photos, second) for scorer, of in self.scorers.items()}
        return f"{name} ({len(own)})", {scorer: float(values.mean()) for scorer, values in won.items()}


def main() -> None:
    parts = ["claims", "junk", "coverage"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("labels", type=Path, nargs="+")
    parser.add_argument("--model", default="strict")
    parser.add_argument("--split", default="test")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    strict, fast = (VQARReward.from_pretrained(name, feature_cache="runs/features") for name in (args.model, "fast"))
    captions = [one for file in args.labels for one in load_claims(file, args.images, [args.split])]
    unseen = unseen_by(captions, strict.config.trained_photos) if args.split == "test" else captions
    benchmark = Benchmark(strict, fast.share_backbone(strict), unseen)
    for part in args.only:
        print_table(
            {name: {key: show(value) for key, value in row.items()} for name, row in getattr(benchmark, part)()}
        )


if __name__ == "__main__":
    main()
