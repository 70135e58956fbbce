"""`VQARReward`, the one class that users meet."""

import copy
import logging
from collections.abc import Sequence
from itertools import islice
from typing import TypedDict

import numpy as np
from torch import Tensor
from transformers import AutoConfig, AutoModel

from vqar_reward.data.images import ImageLike, Photo
from vqar_reward.data.pairs import as_pairs, as_photos
from vqar_reward.runtime import inference
from vqar_reward.scorers.base import Calibration, Captions, Images
from vqar_reward.scorers.claims import ClaimScore, ClaimVerifier
from vqar_reward.scorers.cosine import Cosine
from vqar_reward.scorers.estimates import Estimates
from vqar_reward.scorers.vqar import stored
from vqar_reward.scorers.vqar.alignment import word_prompt
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.scorers.vqar.evidence import prose
from vqar_reward.scorers.vqar.form import penalty
from vqar_reward.scorers.vqar.model import Judgement, VQARModel
from vqar_reward.text.verdicts import SUPPORTED, Prices, Verdict, counted
from vqar_reward.text.words import content_words, looks_foreign, normalise

logger = logging.getLogger(__name__)

_SUPPORTED_WORD = 0.3  # One word says little. About one true word in fourteen fits worse than this.


class WordSupport(TypedDict):
    word: str
    support: float
    supported: bool


class Explanation(TypedDict):
    score: float
    uncertainty: float
    faithfulness: float
    well_formedness: float
    claims: list[ClaimScore]
    words: list[WordSupport]


class VQARReward(VQARModel, ClaimVerifier):
    """The probability that a person accepts a caption for a photo, with no reference caption.

        reward = VQARReward.from_pretrained()  # or "strict", which also checks that each claim is true
        reward.score("dog.jpg", ["A dog catches a ball.", "A cat sleeps."])
        reward.rank("dog.jpg", ["A dog.", "A brown dog catches a ball."])  # by the grade that a reader would give

    It is a `Scorer`, and one instance can serve many threads.
    """

    kind = "vqar"
    _reads_form = True
    _has_warned = False

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return self._judged(photos, captions, progress).members.numpy().mean(1)

    def raw_estimates(
        self, photos: list[Photo], captions: list[str], progress: bool, false_claim_cost: float | None = None
    ) -> Estimates:
        if not self.config.has_grade:
            return super().raw_estimates(photos, captions, progress, false_claim_cost)
        cost = 1.0 if false_claim_cost is None else false_claim_cost
        return self.graded(photos, captions, progress, cost, self._reads_form)

    def without_form(self) -> "VQARReward":
        view = copy.copy(self)
        view._frozen, view._reads_form = self._frozen, False
        return view

    def ensemble_logits(
        self, images: Images, captions: Captions, *, progress: bool = False, masked_labels: float = 0.0
    ) -> np.ndarray:
        """Each head's logit, (pairs, heads), with the best `masked_labels` share of the object labels hidden."""
        return self(images, captions, progress, int(masked_labels * self.config.object_labels)).members.numpy()

    def uncertainty(self, images: Images, captions: Captions, *, progress: bool = False) -> np.ndarray:
        """The standard deviation of each pair's logit over the ensemble of heads."""
        return self.ensemble_logits(images, captions, progress=progress).std(1)

    def explain(self, image: ImageLike, caption: str) -> Explanation:
        """The score's two parts, and how well the photo supports each claim and each word."""
        photo = Photo.of(image)
        members, faithfulness, form = (row[0] for row in self(photo, caption))
        (claims,) = self.claims(photo, caption)
        words = list(dict.fromkeys(content_words(normalise(caption))))
        with inference(self.device):
            vectors = self.encoders.texts([word_prompt(word) for word in words])
            support = self.alignment.support(self.encoders.photos([photo])[0], vectors).tolist()
        trusted = [normalise(c["text"]) for c in claims if self.config.verifier and c["score"] >= SUPPORTED]
        verified = {word for text in trusted for word in content_words(text)}
        return {
            "score": members.mean().sigmoid().item(),
            "uncertainty": members.std(correction=0).item(),
            "faithfulness": faithfulness.sigmoid().item(),
            "well_formedness": form.sigmoid().item(),
            "claims": claims,
            "words": [
                {"word": word, "support": value, "supported": value >= _SUPPORTED_WORD or word in verified}
                for word, value in zip(words, support, strict=True)
            ],
        }

    def beyond_claims(
        self, photos: Sequence[Photo], captions: Sequence[str], verdicts: Sequence[Sequence[Verdict]]
    ) -> np.ndarray:
        """The topic of the most telling claim, and each sentence's form. Filler and repeats can raise neither."""
        telling = [[normalise(one.claim.text) for one in counted(own)] for own in verdicts]
        least = self.config.topic_ramp[0]  # A caption that says nothing is as good as one about something else.
        topics = [max([least, *own.mean(1).tolist()]) for own in self.topics(photos, telling)]
        forms = [penalty(self.form_logits(prose(text)), self.config).sum().item() for text in captions]
        return self.config.tally_topic * np.array(topics) + self._reads_form * self.config.tally_form * np.array(forms)

    def caption_places(self, captions: Captions) -> np.ndarray:
        """Where each caption lies along the principal axes of the training captions, in standard deviations."""
        texts = list(map(normalise, [captions] if isinstance(captions, str) else captions))
        with inference(self.device):
            return self.alignment.places(self.encoders.texts(texts)).cpu().numpy()

    def drift(self, captions: Captions) -> float:
        """The distance, in standard deviations, from the mean training caption to the mean of `captions`."""
        return float(np.linalg.norm(self.caption_places(captions).mean(0)))

    def tag(self, images: Images, *, progress: bool = False) -> list[list[str]]:
        """Each photo's object labels, best first."""
        with inference(self.device):
            return self.alignment.tag(self.encoders.photos(as_photos(images), "Encoding photos" if progress else None))

    def nouns(self) -> list[str]:
        """The labels that `tag` chooses from, the most frequent first."""
        return self.config.vocabulary[: self.config.nouns]

    def baseline(self) -> Cosine:
        """The backbone's plain cosine, calibrated on the same ratings. It shares the reward's cached vectors."""
        config = self.config
        scale, bias = config.cosine_calibration
        calibration = Calibration(scale, bias, config.cosine_thresholds, config.calibration_photos)
        return Cosine(self.plain_encoders, calibration)

    def forward(self, images: Images, captions: Captions, progress: bool = False, masked_labels: int = 0) -> Judgement:
        """The parts of each pair's logit, on the CPU. `masked_labels` hides each photo's best object labels."""
        members, faithfulness, form = self._judged(*as_pairs(images, captions), progress, masked_labels)
        return Judgement(self._calibrated(members), self._calibrated(faithfulness), form)

    @property
    def checks_truth(self) -> bool:
        return bool(self.config.verifier)

    @property
    def has_fitted_grade(self) -> bool:
        return self.config.has_grade

    @property
    def prices(self) -> Prices:
        return Prices(**self.config.prices)

    @property
    def calibration(self) -> Calibration:
        config = self.config
        return Calibration(config.logit_scale, config.logit_bias, config.thresholds, config.trained_photos)

    @property
    def fingerprint(self) -> str:
        return f"{self.digest} {self._reads_form}"

    @property
    def name(self) -> str:
        packaged = {str(stored.PACKAGED): "the fast reward", str(stored.PACKAGED_STRICT): "the strict reward"}
        return packaged.get(self.name_or_path, self.name_or_path or "an unsaved model")

    @property
    def description(self) -> str:
        models = " and ".join(model.description for model in self.frozen_models)
        return f"{self.name}{'' if self._reads_form else ' without its form critic'}, on {models}"

    def _judged(self, photos: list[Photo], captions: list[str], progress: bool, masked: int = 0) -> Judgement:
        found = self.judge(photos, captions, progress, masked, self._reads_form)
        doubtful = self.config.sound_form - 3
        doubted = (text for text, form in zip(captions, found.form.tolist(), strict=True) if form < doubtful)
        if self._reads_form and not self._has_warned:
            known = set(self.config.vocabulary)
            for text in islice((text for text in doubted if looks_foreign(text, known)), 1):
                self._has_warned = True
                logger.warning(
                    "Warning: the form critic reads only everyday English, so captions such as %r score too low. "
                    "Pass form=False or --no-form to score their content alone.",
                    text[:60],
                )
        return found

    def _calibrated(self, logits: Tensor) -> Tensor:
        return self.config.logit_scale * logits + self.config.logit_bias


AutoConfig.register(VQARConfig.model_type, VQARConfig)
AutoModel.register(VQARConfig, VQARReward)
