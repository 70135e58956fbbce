"""The scorer interface, and all that a scorer inherits from it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np
from scipy.special import expit

from vqar_reward.captioning import generation
from vqar_reward.captioning.stepwise import write_by_sentence
from vqar_reward.data.images import ImageLike, Photo
from vqar_reward.data.pairs import as_pairs, as_photos
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import InputError
from vqar_reward.runtime import batched
from vqar_reward.scorers import reranking
from vqar_reward.scorers.estimates import Aspects, Estimates, as_aspects
from vqar_reward.scorers.gate import Gate
from vqar_reward.scorers.trl_reward import TRLReward

Images = ImageLike | Sequence[ImageLike]
Captions = str | Sequence[str]
# Pairs about which to ask one question and then another. So many descriptions stay in a verifier's cache meanwhile.
AT_ONCE = 64


class Calibration(NamedTuple):
    """How a scorer's raw logits become people's, and the photos that it may not be measured on."""

    scale: float = 1.0
    bias: float = 0.0
    thresholds: Mapping[str, float] = {}  # the best score threshold for each F-beta
    trained_photos: Collection[str] = ()  # content hashes
    gate: Gate | None = None


class Ranked(TypedDict):
    index: int
    caption: str
    score: float
    grade: float


class Scorer(ABC):
    """Anything that rates a caption for a photo. A subclass supplies `raw_logits` and `fingerprint`.

    It answers two questions. `score` is whether a caption can be published, and `grades` which of a photo's captions
    is better. A scorer that knows no more than its logits grades by those.

    An image is a path, a PIL image, bytes, an array or a `datasets` image cell. `images` and `captions` are lists
    of equal length, or one image goes with many captions. A score depends on its pair alone.
    """

    kind = "scorer"  # names it in logs
    midpoint = 0.0  # the logit whose score is one half

    @abstractmethod
    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        """One for each pair, of which there is at least one. The captions are as the user wrote them."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the scores would, so that a job knows which stored scores still hold."""

    @property
    def calibration(self) -> Calibration:
        return Calibration()

    def gate(self) -> Gate:
        """The threshold that `calibrate` stored, with its guarantee."""
        if self.calibration.gate is None:
            raise InputError(
                f"There is no gate for {self.name}. Set one with `vqar-reward calibrate --max-bad-share 0.05`, and use "
                "that reward as it is: a gate does not hold with --no-form, --by-claims or unpadded text."
            )
        return self.calibration.gate

    @property
    def name(self) -> str:
        return self.kind

    @property
    def description(self) -> str:
        """For reports."""
        return self.name

    @property
    def photo_needs(self) -> PhotoNeeds:
        """By default the whole photo, as it is."""
        return PhotoNeeds()

    def baseline(self) -> "Scorer | None":
        """The plain cosine of its own backbone, if it has one."""
        return None

    def uncertainty(self, images: Images, captions: Captions, *, progress: bool = False) -> np.ndarray:
        """How far each pair's logit may be off, as a standard deviation."""
        raise InputError(f"This needs a reward with an uncertainty, and {self.name} has none. Use fast or strict.")

    @property
    def checks_truth(self) -> bool:
        """Whether its `verdicts` tell true claims from false ones."""
        return False

    @property
    def has_fitted_grade(self) -> bool:
        """Whether its grades are fitted to readers', on their scale of 1 to 10."""
        return False

    def raw_estimates(self, photos: list[Photo], captions: list[str], progress: bool) -> Estimates:
        """As `raw_logits`, for a subclass that knows more of a caption than its logit."""
        return Estimates.of_grades(self.logits(photos, captions, progress=progress))

    def announce(self, captions: Iterable[str]) -> None:  # noqa: B027
        """A job is about to score these. A scorer that is paid for by the request says how many it will make."""

    def without_form(self) -> "Scorer":
        """This scorer, judging content alone and not whether the text is well-formed English."""
        return self

    def for_training(self, style: str) -> Self:
        """This scorer for a tuning run whose captions have one `style_of`. None can escape it, or make it raise."""
        return self

    def score(self, images: Images, captions: Captions, *, form: bool = True, progress: bool = False) -> np.ndarray:
        """For each pair, the calibrated probability that a person says "good".

        `form=False` scores content alone, and forgives malformed text.
        """
        return expit(self.logits(images, captions, form=form, progress=progress) - self.midpoint)

    def logits(
        self, images: Images, captions: Captions, *, form: bool = True, pessimism: float = 0.0, progress: bool = False
    ) -> np.ndarray:
        """Scores before the sigmoid, plus `midpoint`, minus `pessimism` times their `uncertainty`."""
        if not form:
            return self.without_form().logits(images, captions, pessimism=pessimism, progress=progress)
        photos, texts = as_pairs(images, captions)
        if not texts:
            return np.empty(0, np.float32)
        logits = self.calibration.scale * self.raw_logits(photos, texts, progress) + self.calibration.bias
        return logits - pessimism * self.uncertainty(photos, texts) if pessimism else logits

    def estimates(self, images: Images, captions: Captions, *, progress: bool = False) -> Estimates:
        photos, texts = as_pairs(images, captions)
        return self.raw_estimates(photos, texts, progress) if texts else Estimates.of_grades(np.empty(0, np.float32))

    def grades(
        self, images: Images, captions: Captions, *, pessimism: float = 0.0, progress: bool = False
    ) -> np.ndarray:
        """How much a reader would like to get each caption, minus `pessimism` times its `uncertainty`."""
        grades = self.estimates(images, captions, progress=progress).grade
        return grades - pessimism * self.uncertainty(images, captions) if pessimism else grades

    def aspects(self, images: Images, captions: Captions, *, form: bool = True, progress: bool = False) -> Aspects:
        """An array for each aspect of the pairs. One that this scorer cannot tell is NaN.

        `score` is the probability that a person accepts the caption, and `grade` what a reader would give it out of
        10. `true_facts` and `false_facts` count the specific things that it tells, and `fluency` is the probability
        that it is well-formed text.
        """
        scorer = self if form else self.without_form()
        photos, texts = as_pairs(images, captions)
        scores = []
        estimates = []
        for start in range(0, len(texts) or 1, AT_ONCE):  # With no pairs, one empty batch gives the empty arrays.
            pairs = photos[start : start + AT_ONCE], texts[start : start + AT_ONCE]
            scores.append(scorer.score(*pairs, progress=progress))
            estimates.append(scorer.estimates(*pairs, progress=progress))
        columns = [np.concatenate(parts) for parts in zip(*estimates, strict=True)]
        return as_aspects(np.concatenate(scores), Estimates(*columns))

    def rank(
        self, image: ImageLike, captions: Sequence[str], top_k: int | None = None, *, form: bool = True
    ) -> list[Ranked]:
        """One photo's captions, the highest grade first. Ties keep their order."""
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k must be 1 or more, got {top_k}.")
        captions = [captions] if isinstance(captions, str) else list(captions)
        aspects = self.aspects(Photo.of(image), captions, form=form)
        scores = aspects["score"].tolist()
        grades = aspects["grade"].tolist()
        order = np.argsort(-aspects["grade"], kind="stable")[:top_k].tolist()
        return [{"index": row, "caption": captions[row], "score": scores[row], "grade": grades[row]} for row in order]

    def best_captions(
        self,
        captioner: Any,
        processor: Any,
        images: Images,
        num_candidates: int = 8,
        *,
        likelihood_weight: float = reranking.LIKELIHOOD_WEIGHT,
        threshold: float | None = None,
        gate: bool = False,
        prompt: str | None = None,
        batch_size: int = 8,
        image_splitting: bool = False,
        by_sentence: bool = False,
        **generate_options: Any,
    ) -> list[reranking.Choice]:
        """Generate beams for each photo, and return the one with the highest grade, and the alternatives.

        Args:
            likelihood_weight: Adds this much of the captioner's mean log-probability of a token to each grade.
            threshold: Abstain, with a caption of None, where no candidate scores this much.
            gate: Abstain where the best candidate does not pass the gate that `calibrate` stored.
            prompt: A text prefix for BLIP, or the user's message for a chat model. By default what the captioner was
                trained behind, which for a published BLIP is "a picture of". An empty one turns the prefix off.
            image_splitting: Show a chat model such as SmolVLM the photo's tiles too, which is many times as slow.
            by_sentence: For a chat model's paragraphs. Draw `num_candidates` next sentences, keep the best and go on
                from it, until none raises the grade. The one candidate is then the finished description, of up
                to 96 tokens by default.
            generate_options: For the captioner's `generate`. `max_new_tokens` is 32 unless it is given here, and
                `do_sample=True` draws samples in place of beams.
        """
        if min(num_candidates, batch_size) < 1:
            raise InputError(f"num_candidates and batch_size must be 1 or more, got {num_candidates}, {batch_size}.")
        bar = reranking.Bar(threshold, self.gate() if gate else None)
        if by_sentence:
            if likelihood_weight:
                raise InputError("by_sentence chooses by the reward alone. Leave out likelihood_weight.")
            photos = as_photos(images)
            texts = [
                write_by_sentence(
                    captioner,
                    processor,
                    photo,
                    num_candidates,
                    self.grades,
                    prompt,
                    image_splitting,
                    **generate_options,
                )
                for photo in photos
            ]
            return reranking.choose(self.aspects, photos, texts, None, 0.0, bar)
        choices = []
        for photos in batched(as_photos(images), batch_size):
            captions, log_probs = generation.generate(
                captioner, processor, photos, num_candidates, prompt, image_splitting, **generate_options
            )
            choices += reranking.choose(self.aspects, photos, captions, log_probs, likelihood_weight, bar)
        return choices

    def rerank(
        self,
        images: Images,
        generated: Any,
        processor: Any = None,
        *,
        prompt: str | None = None,
        prompt_length: int | None = None,
        likelihood_weight: float = 0.0,
        threshold: float | None = None,
        gate: bool = False,
    ) -> list[reranking.Choice]:
        """As `best_captions`, for the output of `generate(num_return_sequences=N)` or its decoded texts.

        A BLIP's prefix is taken off where every candidate starts with it; `prompt` names an unusual one, or with ""
        keeps it. `prompt_length` tokens are cut from the start of each sequence. A chat model needs that.
        """
        bar = reranking.Bar(threshold, self.gate() if gate else None)
        captions, log_probs = generation.read_generated(generated, processor, prompt_length, prompt)
        return reranking.choose(self.aspects, as_photos(images), captions, log_probs, likelihood_weight, bar)

    def as_trl_reward(
        self, pessimism: float = 0.0, token_limit: int | None = None, language: str | None = None
    ) -> TRLReward:
        """A plain callable for TRL's `reward_funcs`, which gives the grade.

        Given the trainer's `max_completion_length` as `token_limit`, a sentence that it cut earns nothing, and is
        charged for errors and padding but not for being unfinished.

        A run has one `language`, such as "de", and a caption in another is malformed. By default it is that of most
        captions in the first call.
        """
        if pessimism:
            self.uncertainty([], [])  # A scorer that has none should say so before the training.
        return TRLReward(self.kind, partial(self._training_grades, pessimism), token_limit, self.photo_needs, language)

    def _training_grades(
        self, pessimism: float, photos: list[Any], captions: list[str], style: str, with_form: bool
    ) -> np.ndarray:
        scorer = self if with_form else self.without_form()
        return scorer.for_training(style).grades(photos, captions, pessimism=pessimism)
