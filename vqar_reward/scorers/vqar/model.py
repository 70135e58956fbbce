"""VQAR's trained parts, and the way from a pair to its logits before calibration, and to its grade."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from vqar_reward.data.images import Photo
from vqar_reward.runtime import inference
from vqar_reward.scorers.estimates import Estimates
from vqar_reward.scorers.verifier import States
from vqar_reward.scorers.vqar import passages
from vqar_reward.scorers.vqar.alignment import Alignment
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.scorers.vqar.evidence import GradeEvidence, Telling, prose, telling_part
from vqar_reward.scorers.vqar.form import FormCritic, legibility, penalty
from vqar_reward.scorers.vqar.grade import Grade
from vqar_reward.scorers.vqar.head import Head
from vqar_reward.scorers.vqar.stored import Stored
from vqar_reward.scorers.vqar.truth import Truth, sum_of_words
from vqar_reward.text.claims import Claim, claim_texts, split_claims
from vqar_reward.text.verdicts import Verdict, weakest
from vqar_reward.text.words import normalise, stem

Groups = Sequence[Sequence[str]]  # some texts for each photo
_GRADED_AT_ONCE = 512  # pairs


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
        if config.has_grade:
            self.grade = Grade(config)
        self.post_init()

    def judge(
        self, photos: list[Photo], captions: list[str], progress: bool, masked: int, with_form: bool
    ) -> Judgement:
        """On the CPU. `masked` hides that many of each photo's best object labels."""
        if not captions:
            return Judgement(torch.empty(0, len(self.heads)), torch.empty(0), torch.empty(0))
        photos, captions, rows = _distinct(photos, captions, by_claims=bool(self.config.verifier))
        texts = list(map(normalise, captions))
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
        return Judgement(*(part.cpu()[rows] for part in parts))

    def graded(
        self, photos: list[Photo], captions: list[str], progress: bool, false_claim_cost: float, with_form: bool
    ) -> Estimates:
        photos, captions, rows = _distinct(photos, captions, by_claims=True)
        evidence = self.grade_evidence(photos, captions, progress)
        if not with_form:
            evidence = evidence._replace(form_penalty=torch.zeros(len(captions)))
        with inference(torch.device("cpu")):
            return Estimates(*(column[rows] for column in self.grade(evidence, false_claim_cost)))

    def grade_evidence(self, photos: list[Photo], captions: list[str], progress: bool = False) -> GradeEvidence:
        chunks = [slice(start, start + _GRADED_AT_ONCE) for start in range(0, len(captions), _GRADED_AT_ONCE)]
        shown = tqdm(chunks, "Grading", unit=" batches", disable=not progress or len(chunks) == 1, delay=2)
        found = [self._grade_evidence(photos[chunk], captions[chunk], progress and len(chunks) == 1) for chunk in shown]
        return GradeEvidence(*map(torch.cat, zip(*found, strict=True)))

    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        """Without a verifier, a verdict tells only whether the claim is on topic."""
        if not self.config.verifier:
            topics = self.topics(photos, [[normalise(claim.text) for claim in own] for own in claims], progress)
            logits = ((own.mean(1) - self.config.off_topic).tolist() for own in topics)
            return [list(map(Verdict, *pair)) for pair in zip(claims, logits, strict=True)]

        verdicts: list[list[Verdict]] = [[] for _ in claims]
        for row, found, _ in self._read_claims(photos, claims, progress):
            verdicts[row] = found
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

    def _read_claims(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool
    ) -> Iterator[tuple[int, list[Verdict], list[States]]]:
        """Photo by photo, the row of each caption that has claims, with their verdicts and the verifier's states."""
        by_photo: dict[str, list[int]] = defaultdict(list)
        for row in (row for row, own in enumerate(claims) if own):
            by_photo[photos[row].key].append(row)
        for rows in tqdm(by_photo.values(), "Verifying", unit=" photos", disable=not progress, delay=2):
            texts = [normalise(claim.text) for row in rows for claim in claims[row]]
            unread = iter(self.verifier.read(photos[rows[0]], texts))
            for row in rows:
                states = list(islice(unread, len(claims[row])))
                with inference(torch.device("cpu")):
                    verdicts = self.truth.verdicts(claims[row], states)
                yield row, verdicts, states

    def _grade_evidence(self, photos: list[Photo], captions: list[str], progress: bool) -> GradeEvidence:
        told, word_states = (
            self._verified(photos, captions, progress) if self.config.verifier else self._trusted(captions)
        )
        texts = [part.text for part in told]
        sentences = list(map(prose, captions))
        with inference(self.device):
            cosine = self.encoders.cosines(photos, texts, progress)
            topic = self._head_logits(photos, texts, progress=False).mean(1)
            photo_vectors = self.encoders.photos(photos)
            supported = self.alignment.total_support(photo_vectors, [part.new_words for part in told])
            labels = self.alignment.tag(photo_vectors)
            forms = self.form_logits([text for group in sentences for text in group]).cpu()
        forms_by_caption = forms.split(list(map(len, sentences)))
        named = [{*map(stem, part.new_words)} & {*map(stem, tags)} for part, tags in zip(told, labels, strict=True)]
        return GradeEvidence(
            counts=torch.tensor([part.counts for part in told], dtype=torch.float32),
            supported_words=supported.cpu(),
            named_objects=torch.tensor(list(map(len, named)), dtype=torch.float32),
            word_states=word_states,
            cosine=cosine.cpu(),
            topic=topic.cpu(),
            form_penalty=torch.stack([penalty(logits, self.config).sum() for logits in forms_by_caption]),
            fluency=torch.stack([logits.min().sigmoid() for logits in forms_by_caption]),
        )

    def _verified(self, photos: list[Photo], captions: list[str], progress: bool) -> tuple[list[Telling], Tensor]:
        """What each caption tells by the verifier, and the sum of its states for the new words."""
        told = [telling_part(caption, []) for caption in captions]
        word_states = torch.zeros(len(captions), self.config.verifier_width // 2)
        for row, verdicts, states in self._read_claims(photos, list(map(split_claims, captions)), progress):
            told[row] = telling_part(captions[row], verdicts)
            word_states[row] = sum_of_words(states, told[row].is_new, word_states.shape[1])
        return told, word_states

    def _trusted(self, captions: list[str]) -> tuple[list[Telling], Tensor]:
        """The same with no verifier. Every claim is taken for true, and a word's state is its embedding."""
        told = [telling_part(text, [Verdict(claim, math.inf) for claim in split_claims(text)]) for text in captions]
        word_states = torch.zeros(len(captions), self.config.width)
        for row, part in enumerate(told):
            if part.new_words:
                word_states[row] = self.encoders.word_embeddings(part.new_words).sum(0).cpu()
        return told, word_states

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


def _distinct(photos: list[Photo], captions: list[str], by_claims: bool) -> tuple[list[Photo], list[str], list[int]]:
    """Each distinct pair once, so that equal pairs tie exactly; and every pair's place among those."""
    split = claim_texts if by_claims else lambda _: ()
    keys = [(photo.key, normalise(text), split(text)) for photo, text in zip(photos, captions, strict=True)]
    distinct = dict(zip(keys, zip(photos, captions, strict=True), strict=True))
    places = {key: place for place, key in enumerate(distinct)}
    return [photo for photo, _ in distinct.values()], [text for _, text in distinct.values()], [places[k] for k in keys]


def flattened(photos: Sequence[Photo], groups: Groups) -> tuple[list[Photo], list[str]]:
    pairs = [(photo, text) for photo, group in zip(photos, groups, strict=True) for text in group]
    return [photo for photo, _ in pairs], [text for _, text in pairs]
