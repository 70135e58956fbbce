"""VQAR's trained parts, and the way from a pair to its logits before calibration."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vqar_reward.data.images import Photo
from vqar_reward.runtime import batched, inference
from vqar_reward.scorers.vqar import passages
from vqar_reward.scorers.vqar.alignment import Alignment
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.scorers.vqar.form import FormCritic, penalty
from vqar_reward.scorers.vqar.head import Head
from vqar_reward.scorers.vqar.stored import Stored
from vqar_reward.scorers.vqar.truth import UNRELATED, Truth, all_true, legibility
from vqar_reward.text.claims import claim_texts, split_claims
from vqar_reward.text.words import normalise

Groups = Sequence[Sequence[str]]  # some texts for each photo
_VERIFIED_AT_ONCE = 4096  # claims, whose hidden states are large


class Judgement(NamedTuple):
    """Logits, with one row for each pair."""

    members: Tensor  # each head's, with the form penalty
    faithfulness: Tensor  # their mean without it
    form: Tensor


class VQARModel(Stored):
    def __init__(self, config: VQARConfig) -> None:
        super().__init__(config)
        self.alignment = Alignment(config)
        self.heads = nn.ModuleList(Head(config) for _ in range(config.members))
        self.form = FormCritic(config)
        if config.verifier:
            self.truth = Truth(config)
        self.post_init()

    def judge(
        self, photos: list[Photo], captions: list[str], progress: bool, masked: int, with_form: bool
    ) -> Judgement:
        """On the CPU. `masked` hides that many of each photo's best object labels."""
        if not captions:
            return Judgement(torch.empty(0, len(self.heads)), torch.empty(0), torch.empty(0))
        # Each distinct pair is computed once, so that equal pairs tie exactly.
        split = claim_texts if self.config.verifier else lambda _: ()
        keys = [(photo.key, normalise(text), split(text)) for photo, text in zip(photos, captions, strict=True)]
        distinct = dict(zip(keys, photos, strict=True))
        photos, texts, claims = list(distinct.values()), [key[1] for key in distinct], [key[2] for key in distinct]
        with inference(self.device):
            if self.config.verifier:
                topic = self.best_topic(photos, texts, claims, progress, masked)
                bonus = self._truth_bonus(photos, claims, topic.mean(1), progress)
            else:
                topic = self._overall_topic(photos, texts, progress, masked)
                bonus = topic.new_zeros(len(topic))
            form = self._form_logits(texts)
            added = bonus * legibility(form) + penalty(form) if with_form else bonus
            parts = topic + added[:, None], topic.mean(1) + bonus, form
        rows = {key: row for row, key in enumerate(distinct)}
        return Judgement(*(part.cpu()[[rows[key] for key in keys]] for part in parts))

    def claim_logits(self, photos: Sequence[Photo], claims: Sequence[str], progress: bool = False) -> Tensor:
        """Above zero where the photo supports a normalised claim. Without a verifier, where the claim is on topic."""
        if not claims:
            return torch.empty(0, device=self.device)
        with inference(self.device):
            if not self.config.verifier:
                return self._head_logits(photos, claims, progress).mean(1) - passages.OFF_TOPIC
            chunks = batched(sorted(range(len(claims)), key=lambda at: photos[at].key), _VERIFIED_AT_ONCE)
            logits = torch.empty(len(claims), device=self.device)
            for rows in chunks:
                states = self.verifier.read([photos[at] for at in rows], [claims[at] for at in rows], progress)
                logits[rows] = self.truth.probe(states)[:, 0]
            return logits

    def best_topic(
        self, photos: list[Photo], texts: Sequence[str], claims: Groups, progress: bool = False, masked: int = 0
    ) -> Tensor:
        """Each head's logit. Among several sentences the most telling claim counts, so a true aside costs nothing."""
        groups: list[Sequence[str]] = []
        for text, own in zip(texts, claims, strict=True):
            if passages.length_share(text) and own:
                groups.append(own)
            else:
                groups.append([text, *own] if len({claim.sentence for claim in split_claims(text)}) > 1 else [text])
        by_caption = self._grouped_logits(photos, groups, progress, masked)
        return torch.stack([logits.amax(0) for logits in by_caption])

    def _truth_bonus(self, photos: list[Photo], claims: Groups, topic: Tensor, progress: bool) -> Tensor:
        """The verifier is not asked about an unrelated caption, whose bonus would be zero anyway."""
        asked = [related and bool(own) for related, own in zip((topic > UNRELATED).tolist(), claims, strict=True)]
        bonus, groups = torch.zeros_like(topic), list(compress(claims, asked))
        if groups:
            logits = self.claim_logits(*flattened(list(compress(photos, asked)), groups), progress)
            rows = list(compress(range(len(asked)), asked))
            bonus[rows] = self.truth(topic[rows], all_true(logits, list(map(len, groups))))
        return bonus

    def _overall_topic(self, photos: list[Photo], texts: list[str], progress: bool, masked: int) -> Tensor:
        logits = self._head_logits(photos, texts, progress, masked)
        for row, (photo, text) in enumerate(zip(photos, texts, strict=True)):
            if share := passages.length_share(text):
                groups = passages.stretches(text), passages.passages(text)
                stretches, pieces = self._grouped_logits([photo, photo], groups, False, masked)
                logits[row] = logits[row].lerp(stretches.mean(0), share) + passages.unrelated_penalty(pieces)
        return logits

    def _grouped_logits(self, photos: list[Photo], groups: Groups, progress: bool, masked: int) -> Sequence[Tensor]:
        return self._head_logits(*flattened(photos, groups), progress, masked).split(list(map(len, groups)))

    def _head_logits(self, photos: Sequence[Photo], texts: Sequence[str], progress: bool, masked: int = 0) -> Tensor:
        chunks = (self.alignment(*chunk, masked) for chunk in self.encoders.pairs(photos, texts, progress))
        words = self.alignment.word_vectors
        return torch.cat([torch.stack([head(chunk, words) for head in self.heads], 1) for chunk in chunks])

    def _form_logits(self, texts: list[str]) -> Tensor:
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        batches = (self.encoders.form_tokens(distinct[start : start + 64]) for start in range(0, len(distinct), 64))
        logits = torch.cat([self.form(batch, self.encoders.embed) for batch in batches])
        places = {text: place for place, text in enumerate(distinct)}
        return logits[[places[text] for text in texts]]


def flattened(photos: Sequence[Photo], groups: Groups) -> tuple[list[Photo], list[str]]:
    pairs = [(photo, text) for photo, group in zip(photos, groups, strict=True) for text in group]
    return [photo for photo, _ in pairs], [text for _, text in pairs]
