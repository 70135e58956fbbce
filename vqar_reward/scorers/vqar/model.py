"""VQAR's trained parts, and the way from a pair to its logits before calibration."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from vqar_reward.data.images import Photo
from vqar_reward.runtime import inference
from vqar_reward.scorers.vqar import passages
from vqar_reward.scorers.vqar.alignment import Alignment
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.scorers.vqar.form import FormCritic, legibility, penalty
from vqar_reward.scorers.vqar.head import Head
from vqar_reward.scorers.vqar.stored import Stored
from vqar_reward.scorers.vqar.truth import Truth
from vqar_reward.text.claims import Claim, claim_texts, split_claims
from vqar_reward.text.verdicts import Verdict, weakest
from vqar_reward.text.words import normalise

Groups = Sequence[Sequence[str]]  # some texts for each photo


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
        distinct = dict(zip(keys, zip(photos, captions, strict=True), strict=True))
        photos, captions = map(list, zip(*distinct.values(), strict=True))
        texts = [text for _, text, _ in distinct]
        with inference(self.device):
            if self.config.verifier:
                topic, truth = self.strict_evidence(photos, captions, progress, masked)
                bonus = self.truth(topic.mean(1), truth)
            else:
                topic = self._overall_topic(photos, texts, progress, masked)
                bonus = topic.new_zeros(len(topic))
            form = self.form_logits(texts)
            added = bonus * legibility(form, self.config) + penalty(form, self.config) if with_form else bonus
            parts = topic + added[:, None], topic.mean(1) + bonus, form
        rows = {key: row for row, key in enumerate(distinct)}
        return Judgement(*(part.cpu()[[rows[key] for key in keys]] for part in parts))

    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        """Without a verifier, a verdict tells only whether the claim is on topic."""
        texts = [[normalise(claim.text) for claim in own] for own in claims]
        if not self.config.verifier:
            topics = self.topics(photos, texts, progress)
            logits = ((own.mean(1) - self.config.off_topic).tolist() for own in topics)
            return [list(map(Verdict, *pair)) for pair in zip(claims, logits, strict=True)]

        by_photo: dict[str, list[int]] = defaultdict(list)
        for row in (row for row, own in enumerate(claims) if own):
            by_photo[photos[row].key].append(row)
        verdicts: list[list[Verdict]] = [[] for _ in claims]
        for rows in tqdm(by_photo.values(), "Verifying", unit=" photos", disable=not progress, delay=2):
            states = iter(self.verifier.read(photos[rows[0]], [text for row in rows for text in texts[row]]))
            with inference(torch.device("cpu")):
                for row in rows:
                    verdicts[row] = self.truth.verdicts(claims[row], list(islice(states, len(claims[row]))))
        return verdicts

    def strict_evidence(
        self, photos: list[Photo], captions: list[str], progress: bool = False, masked: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Each head's logit that a caption is on topic, and the logit of its weakest claim."""
        claims = list(map(split_claims, captions))
        groups = [self._topic_texts(*pair) for pair in zip(captions, claims, strict=True)]
        topic = torch.stack([logits.amax(0) for logits in self.topics(photos, groups, progress, masked)])
        # The verifier is not asked about an unrelated caption, for which truth counts nothing.
        related = (topic.mean(1) > self.config.topic_ramp[0]).tolist()
        asked = [own if is_related else [] for own, is_related in zip(claims, related, strict=True)]
        verdicts = self.verify(photos, asked, progress)
        return topic, topic.new_tensor([weakest(own, self.config.weakest_sharpness) for own in verdicts])

    def topics(
        self, photos: Sequence[Photo], groups: Groups, progress: bool = False, masked: int = 0
    ) -> Sequence[Tensor]:
        """For each photo, every head's logit for each of its normalised texts, (texts, heads)."""
        owners, texts = flattened(photos, groups)
        with inference(self.device):
            logits = self._head_logits(owners, texts, progress, masked) if texts else torch.empty(0, len(self.heads))
        return logits.split(list(map(len, groups))) if groups else []

    def form_logits(self, texts: Sequence[str]) -> Tensor:
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        batches = (self.encoders.form_tokens(distinct[start : start + 64]) for start in range(0, len(distinct), 64))
        with inference(self.device):
            logits = torch.cat([self.form(batch, self.encoders.embed) for batch in batches])
        places = {text: place for place, text in enumerate(distinct)}
        return logits[[places[text] for text in texts]]

    def _topic_texts(self, caption: str, claims: list[Claim]) -> list[str]:
        """The best of these gives a strict reward its topic, so that a true aside costs nothing."""
        text, parts = normalise(caption), list(dict.fromkeys(normalise(claim.text) for claim in claims))
        if parts and passages.length_share(text, self.config):
            return parts
        return [text, *parts] if len({claim.sentence for claim in claims}) > 1 else [text]

    def _overall_topic(self, photos: list[Photo], texts: list[str], progress: bool, masked: int) -> Tensor:
        logits = self._head_logits(photos, texts, progress, masked)
        for row, (photo, text) in enumerate(zip(photos, texts, strict=True)):
            if share := passages.length_share(text, self.config):
                groups = passages.stretches(text), passages.passages(text, self.config)
                stretches, pieces = self.topics([photo, photo], groups, False, masked)
                unrelated = (pieces.amin(0) - self.config.off_topic).clamp(max=0)
                logits[row] = logits[row].lerp(stretches.mean(0), share) + unrelated
        return logits

    def _head_logits(self, photos: Sequence[Photo], texts: Sequence[str], progress: bool, masked: int = 0) -> Tensor:
        chunks = (self.alignment(*chunk, masked) for chunk in self.encoders.pairs(photos, texts, progress))
        words = self.alignment.word_vectors
        return torch.cat([torch.stack([head(chunk, words) for head in self.heads], 1) for chunk in chunks])


def flattened(photos: Sequence[Photo], groups: Groups) -> tuple[list[Photo], list[str]]:
    pairs = [(photo, text) for photo, group in zip(photos, groups, strict=True) for text in group]
    return [photo for photo, _ in pairs], [text for _, text in pairs]
