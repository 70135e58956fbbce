"""`VQARReward`, the one class that users meet. Its `forward` is the whole way from a pair to its aspects."""

import copy
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from vqar_reward.claims.splitting import Claim, split_claims
from vqar_reward.claims.tally import Prices
from vqar_reward.claims.verdicts import SUPPORTED, Verdict, counted
from vqar_reward.data.images import ImageLike, Photo
from vqar_reward.data.pairs import as_pairs, as_photos, flattened
from vqar_reward.data.pixels import PhotoNeeds, combined
from vqar_reward.errors import InputError, loading
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.frozen.frozen_model import Frozen
from vqar_reward.frozen.verifier import ClaimStates, Verifier
from vqar_reward.hub import upload
from vqar_reward.internals import Float32Model
from vqar_reward.reward import batching, checkpoint
from vqar_reward.reward.alignment import Alignment, word_prompt
from vqar_reward.reward.config import VQARConfig
from vqar_reward.reward.form_critic import FormCritic
from vqar_reward.reward.frozen_models import FrozenModels
from vqar_reward.reward.grade import Grade
from vqar_reward.reward.grade_evidence import GradeEvidence, gather_evidence
from vqar_reward.reward.heads import Head
from vqar_reward.reward.probes import ClaimProbes, ClaimsByCaption, TruthBonus
from vqar_reward.reward.topic import Topic
from vqar_reward.runtime import PLAIN_KERNELS, choose_device, encoder_dtype, inference
from vqar_reward.scorers.capabilities import Explanation
from vqar_reward.scorers.claim_verifier import ClaimVerifier
from vqar_reward.scorers.cosine import Cosine
from vqar_reward.scorers.estimates import Aspects, Estimates, as_aspects
from vqar_reward.scorers.gate import Gate
from vqar_reward.scorers.scorer import Calibration, Captions, Images
from vqar_reward.text.caption_style import language_in
from vqar_reward.text.language import language_of, name_of
from vqar_reward.text.words import content_words, normalise

_SUPPORTED_WORD = 0.3  # One word says little. About one true word in fourteen fits worse than this.


class Output(NamedTuple):
    """A row for each pair. Logits are not yet calibrated, and what was not asked for is NaN."""

    members: Tensor  # the score's logit by each head, (pairs, heads)
    faithfulness: Tensor  # their mean, without the form critic's part
    form: Tensor  # the logit that the caption is well formed
    estimates: Tensor  # the grade and the counts behind it, as the fields of `Estimates`


class VQARReward(Float32Model, ClaimVerifier):
    """The probability that a person accepts a caption for a photo, with no reference caption.

        reward = VQARReward.from_pretrained()  # or "strict", which also checks that each claim is true
        reward.score("dog.jpg", ["A dog catches a ball.", "A cat sleeps."])
        reward.rank("dog.jpg", ["A dog.", "A brown dog catches a ball."])  # by the grade that a reader would give

    It is a `Scorer`, and one instance can serve many threads. Its weights are only those of the small trained parts.
    """

    config_class = VQARConfig
    config: VQARConfig
    kind = "vqar"

    def __init__(self, config: VQARConfig) -> None:
        super().__init__(config)
        self.frozen = FrozenModels()  # the backbone, and a strict reward's verifier
        self.alignment = Alignment(config)
        self.heads = nn.ModuleList(Head(config) for _ in range(config.members))
        self.form = FormCritic(config)
        if config.verifier:
            self.probes = ClaimProbes(config)
            self.truth_bonus = TruthBonus(config)
        if config.has_grade:
            self.grade = Grade(config)
        self._reads_form = True
        self._run_style: str | None = None
        self.post_init()

    @torch.no_grad()
    def forward(
        self,
        images: Images,
        captions: Captions,
        *,
        with_score: bool = True,
        with_grade: bool = True,
        false_claim_cost: float = 1.0,
        masked_labels: int = 0,
    ) -> Output:
        """One batch, on the reward's device. `aspects`, `score` and `grades` call this for any number of pairs."""
        photos, captions = as_pairs(images, captions)
        self._require_languages(captions)
        with_grade = with_grade and self.config.has_grade
        output = self._unknown(len(captions))

        # 1. Is the caption about this photo? The backbone reads both, and each head gives a logit.
        if with_score:
            topic = self.topic(masked_labels).of_captions(photos, captions)

        # 2. Is each of its claims true? The verifier reads them against the photo, and probes read its states.
        if with_grade:
            verdicts, states = self._check(photos, list(map(split_claims, captions)))
        elif with_score and self.checks_truth:
            claims = self.truth_bonus.claims_that_count(list(map(split_claims, captions)), topic.mean(1))
            verdicts, _ = self._check(photos, claims)

        # 3. The score's logit: the topic, plus a bonus for truth, less a penalty for malformed text.
        #    `Scorer.logits` calibrates it, and `Scorer.score` takes the sigmoid.
        if with_score:
            bonus = topic.new_zeros(len(captions))
            if self.checks_truth:
                bonus = self.truth_bonus(topic.mean(1), self.truth_bonus.weakest_claims(verdicts))
            form = self.form.read(captions, self.backbone, self._run_style)
            added = bonus
            if self._reads_form:
                added = bonus * self.form.legibility(form) + self.form.penalty(form)
            output = output._replace(members=topic + added[:, None], faithfulness=topic.mean(1) + bonus, form=form)

        # 4. The grade: what is left without filler gives counts of true and false facts, and those the grade.
        if with_grade:
            sentence_form = self.form.read_sentences(captions, self.backbone, self._run_style)
            evidence = gather_evidence(photos, captions, verdicts, states, self.topic(), sentence_form)
            output = output._replace(estimates=self.grade(evidence, false_claim_cost, self._reads_form))
        return output

    # What `Scorer` and `ClaimVerifier` build all their methods on.

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return self._run(photos, captions, progress, with_grade=False).members.numpy().mean(1)

    def raw_estimates(
        self, photos: list[Photo], captions: list[str], progress: bool, false_claim_cost: float | None = None
    ) -> Estimates:
        if not self.config.has_grade:
            return super().raw_estimates(photos, captions, progress, false_claim_cost)
        cost = 1.0 if false_claim_cost is None else false_claim_cost
        output = self._run(photos, captions, progress, with_score=False, false_claim_cost=cost)
        return Estimates(*output.estimates.numpy().T)

    def aspects(self, images: Images, captions: Captions, *, form: bool = True, progress: bool = False) -> Aspects:
        if not self.config.has_grade:
            return super().aspects(images, captions, form=form, progress=progress)
        reward = self if form else self.without_form()
        output = reward._run(*as_pairs(images, captions), progress)
        scores = self._calibrated(output.members.mean(1)).sigmoid()
        return as_aspects(scores.numpy(), Estimates(*output.estimates.numpy().T))

    def verify(self, photos: Sequence[Photo], claims: ClaimsByCaption, progress: bool = False) -> list[list[Verdict]]:
        """Without a verifier, a verdict tells only whether the claim is on topic."""
        self._require_languages(" ".join(claim.text for claim in caption_claims) for caption_claims in claims)
        verdicts: list[list[Verdict]] = [[] for _ in claims]
        for rows in self._batches(photos, progress):
            batch_photos = [photos[row] for row in rows]
            batch_claims = [claims[row] for row in rows]
            with inference(self.device):
                if self.checks_truth:
                    batch_verdicts = self._check(batch_photos, batch_claims)[0]
                else:
                    batch_verdicts = self._on_topic(batch_photos, batch_claims)
            for row, caption_verdicts in zip(rows, batch_verdicts, strict=True):
                verdicts[row] = caption_verdicts
        return verdicts

    def beyond_claims(
        self, photos: Sequence[Photo], captions: Sequence[str], verdicts: Sequence[Sequence[Verdict]]
    ) -> np.ndarray:
        """The topic of the most telling claim, and each sentence's form. Filler and repeats can raise neither."""
        telling = []
        for caption_verdicts in verdicts:
            telling.append([normalise(verdict.claim.text) for verdict in counted(caption_verdicts)])
        with inference(self.device):
            topics = self._mean_topics(photos, telling)
            form_penalties, _ = self.form.read_sentences(captions, self.backbone, self._run_style)
        unrelated = self.config.topic_ramp[0]  # A caption that says nothing is as good as one about something else.
        best_topics = np.array([max([unrelated, *logits]) for logits in topics])
        form_weight = self.config.tally_form if self._reads_form else 0.0
        return self.config.tally_topic * best_topics + form_weight * form_penalties.cpu().numpy()

    def without_form(self) -> "VQARReward":
        view = copy.copy(self)
        view._reads_form = False
        return view

    def for_training(self, style: str) -> Self:
        self._require_language(language_in(style))
        view = copy.copy(self)
        view._run_style = style
        return view

    def baseline(self) -> Cosine:
        """The backbone's plain cosine, calibrated on the same ratings. It shares the reward's cached vectors."""
        config = self.config
        scale, bias = config.cosine_calibration
        calibration = Calibration(scale, bias, config.cosine_thresholds, config.calibration_photos)
        return Cosine(self.frozen.plain_backbone(config, self.device), calibration)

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
        # Without the form critic or the padding, the scores are not those that the gate was set on.
        has_gate = config.gate and self._reads_form and not self.frozen.skips_padding
        gate = Gate(**config.gate) if has_gate else None
        return Calibration(config.logit_scale, config.logit_bias, config.thresholds, config.trained_photos, gate)

    @property
    def photo_needs(self) -> PhotoNeeds:
        return combined([model.photo_needs for model in self.frozen_models])

    @property
    def digest(self) -> str:
        """Of the config and the weights. Where the reward lies has no part in it."""
        settings = self.config.to_dict() | {"transformers_version": None, "_name_or_path": None}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    @property
    def fingerprint(self) -> str:
        identities = " ".join(model.identity for model in self.frozen_models)
        return f"{self.digest} {identities} {self._reads_form}"

    @property
    def name(self) -> str:
        packaged = {str(checkpoint.PACKAGED): "the fast reward", str(checkpoint.PACKAGED_STRICT): "the strict reward"}
        return packaged.get(self.name_or_path, self.name_or_path or "an unsaved model")

    @property
    def description(self) -> str:
        models = " and ".join(model.description for model in self.frozen_models)
        return f"{self.name}{'' if self._reads_form else ' without its form critic'}, on {models}"

    # What only this reward can tell.

    def explain(self, image: ImageLike, caption: str) -> Explanation:
        """The score's two parts, and how well the photo supports each claim and each word."""
        photo = Photo.of(image)
        output = self._run(*as_pairs(photo, caption), with_grade=False)
        members = self._calibrated(output.members[0])
        (claims,) = self.claims(photo, caption)
        words = list(dict.fromkeys(content_words(normalise(caption))))
        with inference(self.device):
            vectors = self.backbone.texts([word_prompt(word) for word in words])
            support = self.alignment.support(self.backbone.photos([photo])[0], vectors).tolist()
        true_claims = [claim["text"] for claim in claims if self.checks_truth and claim["score"] >= SUPPORTED]
        verified = {word for text in true_claims for word in content_words(normalise(text))}
        return {
            "score": members.mean().sigmoid().item(),
            "uncertainty": members.std(correction=0).item(),
            "faithfulness": self._calibrated(output.faithfulness).sigmoid().item(),
            "well_formedness": output.form.sigmoid().item(),
            "claims": claims,
            "words": [
                {"word": word, "support": value, "supported": value >= _SUPPORTED_WORD or word in verified}
                for word, value in zip(words, support, strict=True)
            ],
        }

    def ensemble_logits(
        self, images: Images, captions: Captions, *, progress: bool = False, masked_labels: float = 0.0
    ) -> np.ndarray:
        """Each head's logit, (pairs, heads), with the best `masked_labels` share of the object labels hidden."""
        masked = int(masked_labels * self.config.object_labels)
        output = self._run(*as_pairs(images, captions), progress, with_grade=False, masked_labels=masked)
        return self._calibrated(output.members).numpy()

    def uncertainty(self, images: Images, captions: Captions, *, progress: bool = False) -> np.ndarray:
        """The standard deviation of each pair's logit over the ensemble of heads."""
        return self.ensemble_logits(images, captions, progress=progress).std(1)

    def caption_places(self, captions: Captions) -> np.ndarray:
        """Where each caption lies along the principal axes of the training captions, in standard deviations."""
        texts = list(map(normalise, [captions] if isinstance(captions, str) else captions))
        with inference(self.device):
            return self.alignment.places(self.backbone.texts(texts)).cpu().numpy()

    def drift(self, captions: Captions) -> float:
        """The distance, in standard deviations, from the mean training caption to the mean of `captions`."""
        return float(np.linalg.norm(self.caption_places(captions).mean(0)))

    def tag(self, images: Images, *, progress: bool = False) -> list[list[str]]:
        """Each photo's object labels, best first."""
        with inference(self.device):
            return self.alignment.tag(self.backbone.photos(as_photos(images), "Encoding photos" if progress else None))

    def nouns(self) -> list[str]:
        """The labels that `tag` chooses from, the most frequent first."""
        return self.config.vocabulary[: self.config.nouns]

    # Loading and saving.

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike | None = None,
        *args: Any,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        feature_cache: str | os.PathLike | None = None,
        unpadded: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load "fast", which is the default, or "strict", or a reward from a folder or the Hub. A folder wins.

        Args:
            device: By default the accelerator, if there is one.
            dtype: The frozen models'. By default bfloat16 where the hardware has it. The rest is always float32.
            feature_cache: A folder that keeps the frozen models' outputs between runs.
            unpadded: Read a short caption in under half the time, with slightly different scores. It is not saved.
            kwargs: As for any `transformers` model, such as `revision`, `token` and `local_files_only`.
        """
        name = checkpoint.resolve(pretrained_model_name_or_path)
        frozen_options = {key: kwargs[key] for key in checkpoint.HUB_OPTIONS if key in kwargs}
        frozen_options |= {"dtype": encoder_dtype(dtype), "feature_cache": feature_cache}
        with torch.random.fork_rng(devices=[]):  # Making the layers draws random numbers, which are the caller's.
            stored = checkpoint.read(name, **kwargs)
            if stored.config.judge:
                raise InputError(f"{name} holds a calibrated judge. Load it with `vqar_reward.load_reward`.")
            options = stored.unused_options | PLAIN_KERNELS | {"dtype": torch.float32, "output_loading_info": True}
            with loading("reward", name):
                reward, loading_info = super().from_pretrained(
                    None, *args, config=stored.config, state_dict=stored.weights, **options
                )
        if missing := loading_info["missing_keys"]:
            raise InputError(f"{name} lacks the tensor {min(missing)}, so its scores would be random. Copy it again.")
        reward.name_or_path = name
        reward.frozen = FrozenModels(frozen_options, unpadded, stored.copies)
        return reward if "device_map" in kwargs else reward.to(choose_device(device))

    def save_pretrained(
        self, save_directory: str | os.PathLike, include_backbone: bool | None = None, **kwargs: Any
    ) -> None:
        """Write `config.json`, `model.safetensors` and a model card.

        With `include_backbone`, which takes in a strict reward's verifier too, the folder loads offline. By default it
        does so if this reward came from such a folder, or if the reward that it held did.
        """
        folder = Path(save_directory).absolute()
        if kwargs.pop("push_to_hub", False):  # transformers would upload the folder without its card.
            self.push_to_hub(kwargs.pop("repo_id", folder.name), **kwargs)
            kwargs = {}
        if include_backbone is None:  # The copies may be the only ones left of the models that the config names.
            include_backbone = bool(self.frozen.copies) or checkpoint.holds_frozen_models(folder)
        models = self.frozen_models if include_backbone else []
        checkpoint.write(folder, self.config, partial(super().save_pretrained, **kwargs), models, self.frozen)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | None = None,
        include_backbone: bool | None = None,
        subfolder: str | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Upload the reward with its own model card, to the branch `revision`. `kwargs` go to `HfApi.upload_folder`."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(Path(folder, subfolder or ""), include_backbone)
            return upload(folder, repo_id, private=private, token=token, revision=revision, **kwargs)

    # Its parts, for the code that fits and measures them.

    @property
    def backbone(self) -> Backbone:
        return self.frozen.backbone(self.config, self.device)

    @property
    def verifier(self) -> Verifier:
        return self.frozen.verifier(self.config, self.device)

    @property
    def frozen_models(self) -> list[Frozen]:
        return [self.backbone, self.verifier] if self.config.verifier else [self.backbone]

    def preload(self) -> Self:
        """Load the frozen models now, and not at the first score."""
        _ = self.frozen_models
        return self

    def share_backbone(self, other: "VQARReward") -> Self:
        """Use `other`'s loaded backbone and its cached vectors, if both name the same one and read text alike."""
        if self.config.backbone == other.config.backbone and self.frozen.skips_padding == other.frozen.skips_padding:
            self.frozen.use(other.backbone)
        return self

    def topic(self, masked_labels: int = 0) -> Topic:
        return Topic(self.backbone, self.alignment, self.heads, self.config, masked_labels)

    def grade_evidence(self, photos: list[Photo], captions: list[str], progress: bool = False) -> GradeEvidence:
        """What step 4 of `forward` reads, on the CPU."""

        def gather(photos: list[Photo], captions: list[str]) -> GradeEvidence:
            verdicts, states = self._check(photos, list(map(split_claims, captions)))
            form = self.form.read_sentences(captions, self.backbone)
            return gather_evidence(photos, captions, verdicts, states, self.topic(), form)

        return GradeEvidence(*self._in_batches(gather, photos, captions, progress))

    def _check(
        self, photos: Sequence[Photo], claims: ClaimsByCaption
    ) -> tuple[list[list[Verdict]], ClaimStates | None]:
        """The verdicts, and the verifier's states. A reward with no verifier takes every claim for true."""
        if not self.checks_truth:
            return [[Verdict(claim, math.inf) for claim in caption_claims] for caption_claims in claims], None
        states = self.verifier.read(*flattened(photos, _normalised(claims)))
        return self.probes(claims, states), states

    def _on_topic(self, photos: Sequence[Photo], claims: ClaimsByCaption) -> list[list[Verdict]]:
        topics = self._mean_topics(photos, _normalised(claims))
        verdicts = []
        for caption_claims, logits in zip(claims, topics, strict=True):
            margins = [logit - self.config.off_topic for logit in logits]
            verdicts.append([Verdict(claim, margin) for claim, margin in zip(caption_claims, margins, strict=True)])
        return verdicts

    def _mean_topics(self, photos: Sequence[Photo], groups: Sequence[Sequence[str]]) -> list[list[float]]:
        logits = iter(self.topic().of_texts(*flattened(photos, groups)).mean(1).tolist())
        return [[next(logits) for _ in group] for group in groups]

    def _run(self, photos: list[Photo], captions: list[str], progress: bool = False, **options: Any) -> Output:
        """`forward` for any number of pairs, with its output on the CPU."""
        if not captions:
            return Output(*(part.cpu() for part in self._unknown(0)))
        reads_claims = self.checks_truth or options.get("with_grade", True)
        photos, texts, indices = batching.distinct(photos, captions, reads_claims)
        parts = self._in_batches(partial(self.forward, **options), photos, texts, progress)
        return Output(*(part[indices] for part in parts))

    def _in_batches(
        self,
        work: Callable[[list[Photo], list[str]], Sequence[Tensor]],
        photos: list[Photo],
        captions: list[str],
        progress: bool,
    ) -> list[Tensor]:
        self._require_languages(captions)  # `forward` would refuse a late one only after the earlier batches' work.
        with inference(self.device):
            return batching.gathered(work, photos, captions, self._batches(photos, progress))

    def _batches(self, photos: Sequence[Photo], progress: bool) -> Iterator[list[int]]:
        return batching.by_photo(photos, is_slow=self.checks_truth and self.device.type == "cpu", progress=progress)

    def _unknown(self, pairs: int) -> Output:
        shapes = (pairs, len(self.heads)), (pairs,), (pairs,), (pairs, len(Estimates._fields))
        return Output(*(torch.full(shape, torch.nan, device=self.device) for shape in shapes))

    def _calibrated(self, logits: Tensor) -> Tensor:
        return self.config.logit_scale * logits + self.config.logit_bias

    def _require_language(self, language: str) -> None:
        known = self.config.verifier_languages
        if self.checks_truth and known is not None and language not in known:
            raise InputError(
                f"The verifier of {self.name} cannot check {name_of(language)}. Use a multilingual judge, such as "
                "Qwen/Qwen3-VL-8B-Instruct, or the fast reward, which scores a caption's topic in any language."
            )

    def _require_languages(self, captions: Iterable[str]) -> None:
        """A tuning run's was checked at its start, and the critic charges its captions in any other."""
        if self.checks_truth and not self._run_style:
            for caption in captions:
                self._require_language(language_of(caption))


def _normalised(claims: Sequence[Sequence[Claim]]) -> list[list[str]]:
    return [[normalise(claim.text) for claim in caption_claims] for caption_claims in claims]


AutoConfig.register(VQARConfig.model_type, VQARConfig)
AutoModel.register(VQARConfig, VQARReward)
