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
        options = {"question": strict.config.verifier_question, "depth": 1}
        self._verifier = Verifier(name, None, strict.device, **strict.verifier.options, **options)
        model = AutoModelForImageTextToText.from_pretrained(name)
        tokenizer = AutoTokenizer.from_pretrained(name)
        answer_ids = tokenizer([" Yes", " No"], add_special_tokens=False).input_ids
        yes, no = model.lm_head.weight[answer_ids, :][:, 0].float()
        self._norm = model.get_decoder().norm.float()
        self._direction = yes - no

    @torch.no_grad()
    def verify(self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False) -> list:
        verdicts = []
        for photo, caption_claims in zip(photos, claims, strict=True):
            texts = [normalise(claim.text) for claim in caption_claims]
            states = self._verifier.read([photo] * len(texts), texts)
            answer_states, _ = states.claims.chunk(2, dim=1)
            logits = (self._norm(answer_states) @ self._direction).tolist()
            verdicts.append(list(map(Verdict, caption_claims, logits)))
        return verdicts

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        """The sum of 2p - 1 over the claims."""
        sums = [sum(2 * verdict.score - 1 for verdict in verdicts) for verdicts in self.verdicts(photos, captions)]
        return np.array(sums, np.float32)


class Benchmark:
    def __init__(self, strict: VQARReward, fast: VQARReward, captions: list[LabelledCaption]) -> None:
        self.strict = strict
        self.fast = fast
        self.captions = [caption for caption in captions if caption.source != "padded"]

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

    def of_source(self, prefix: str) -> list[LabelledCaption]:
        return [caption for caption in self.captions if caption.source.startswith(prefix)]

    def claims(self) -> Rows:
        for name, source in (GROUPS | {"All": ""}).items():
            table = judged_claims(self.strict, self.of_source(source))
            plain = judged_claims(self.yes, self.of_source(source))
            table["cosine"] = self.fast.baseline().logits(table.photo, table.text)
            auc = compare(metrics.auc, {"auc": plain.logit.to_numpy()}, plain.true.to_numpy(float), plain.key)["auc"]
            yield name, on_claims(table) | {"yes_auc": auc, "yes_bias": (plain.score - plain.true).mean()}

    def junk(self) -> Rows:
        """One of BLIP's own junk words goes at the start of a true one-liner, or anywhere in it."""
        rng = random.Random(0)
        by_photo = {row.photo.key: row for row in self.of_source("blip") if row.claims[0].label == "true"}
        sound = list(by_photo.values())
        for name, anywhere in {"Junk at the start loses": False, "Junk anywhere loses": True}.items():
            damaged = []
            for row in sound:
                words = row.caption.split()
                position = rng.randint(0, len(words)) if anywhere else 0
                if not anywhere and words[0] == "a":  # At the start, the junk takes the article's place.
                    del words[0]
                words.insert(position, rng.choice(JUNK))
                damaged.append(" ".join(words))
            yield self._wins(name, sound, [row.caption for row in sound], damaged)

    def coverage(self) -> Rows:
        """Draw photos from these, and label a random fifth of their claims. The truth is the mean over them all."""
        captions = self.of_source("smolvlm")
        rng = np.random.default_rng(0)
        rows_by_photo = []  # up to three captions of each
        for key in sorted({caption.photo.key for caption in captions}):
            rows_by_photo.append([row for row, caption in enumerate(captions) if caption.photo.key == key][:3])
        is_false = [np.array([claim.label == "false" for claim in caption.claims], float) for caption in captions]
        truth = np.mean([is_false[row].sum() for rows in rows_by_photo for row in rows])
        photos = [caption.photo for caption in captions]
        claims = [[labelled.claim for labelled in caption.claims] for caption in captions]
        for name, verifier in {"strict": self.strict, "Yes": self.yes}.items():
            predicted = [shares(verdicts)[:, 1] for verdicts in verifier.verify(photos, claims)]
            by_method = defaultdict(list)
            for _ in range(200):
                drawn = []
                draws = []  # A photo that is drawn twice counts as two.
                for draw, photo in enumerate(rng.choice(len(rows_by_photo), len(rows_by_photo))):
                    drawn += rows_by_photo[photo]
                    draws += [draw] * len(rows_by_photo[photo])
                labels = [np.where(rng.random(len(is_false[row])) < 0.2, is_false[row], np.nan) for row in drawn]
                by_method["corrected"].append(corrected_count([predicted[row] for row in drawn], labels, tuple(draws)))
                counts = np.array([predicted[row].sum() for row in drawn])
                by_method["alone"].append(mean_interval(counts, tuple(draws)))
            for method, intervals in by_method.items():
                value, low, high = np.transpose(intervals)
                covers = ((low <= truth) & (truth <= high)).mean()
                yield (
                    f"{name}, {method}",
                    {"truth": truth, "estimate": value.mean(), "width": (high - low).mean(), "covers": covers},
                )

    def _wins(self, name: str, rows: list[LabelledCaption], first: list[str], second: list[str]) -> tuple[str, dict]:
        photos = [row.photo for row in rows]
        won = {scorer: score(photos, first) > score(photos, second) for scorer, score in self.scorers.items()}
        return f"{name} ({len(rows)})", {scorer: float(values.mean()) for scorer, values in won.items()}


def main() -> None:
    parts = ["claims", "junk", "coverage"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("labels", type=Path, nargs="+")
    parser.add_argument("--model", default="strict")
    parser.add_argument("--split", default="test")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    strict = VQARReward.from_pretrained(args.model, feature_cache="runs/features")
    fast = VQARReward.from_pretrained("fast", feature_cache="runs/features")
    captions = [caption for file in args.labels for caption in load_claims(file, args.images, [args.split])]
    unseen = unseen_by(captions, strict.config.trained_photos) if args.split == "test" else captions
    benchmark = Benchmark(strict, fast.share_backbone(strict), unseen)
    for part in args.only:
        table = {}
        for name, row in getattr(benchmark, part)():
            table[name] = {key: show(value) for key, value in row.items()}
        print_table(table)


if __name__ == "__main__":
    main()
