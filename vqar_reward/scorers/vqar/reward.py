"""`VQARReward`, the one class that users meet."""

import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from vqar_reward.data.images import ImageLike, Photo
from vqar_reward.data.pairs import as_pairs, as_photos
from vqar_reward.errors import InputError, loading
from vqar_reward.files import whole_folder
from vqar_reward.hub import local_folder, upload
from vqar_reward.internals import OwnWeights
from vqar_reward.runtime import PLAIN_KERNELS, choose_device, encoder_dtype, inference
from vqar_reward.scorers.base import Calibration, Captions, Images, Scorer
from vqar_reward.scorers.cosine import Cosine
from vqar_reward.scorers.encoders import Encoders
from vqar_reward.scorers.vqar.alignment import Alignment, word_prompt
from vqar_reward.scorers.vqar.card import model_card
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.scorers.vqar.form import FormCritic, penalty
from vqar_reward.scorers.vqar.head import Head
from vqar_reward.scorers.vqar.passages import passages, unrelated_penalty
from vqar_reward.text.words import content_words, normalise

PACKAGED = Path(__file__).parents[2] / "pretrained"

_BACKBONE = "backbone"  # the subfolder of a reward that was saved with it
_LOADING = threading.Lock()


class WordSupport(TypedDict):
    word: str
    support: float
    supported: bool


class Explanation(TypedDict):
    score: float
    uncertainty: float
    faithfulness: float
    well_formedness: float
    words: list[WordSupport]


class VQARReward(OwnWeights, Scorer):
    """The probability that a person accepts a caption for a photo, with no reference caption.

        reward = VQARReward.from_pretrained()
        reward.score("dog.jpg", ["A dog catches a ball.", "A cat sleeps."])

    It is a `Scorer`, and one instance can serve many threads. The weights are the head's only; the frozen backbone is
    loaded on first use.
    """

    kind = "vqar"
    config_class = VQARConfig
    config: VQARConfig

    def __init__(self, config: VQARConfig) -> None:
        super().__init__(config)
        self.alignment = Alignment(config)
        self.heads = nn.ModuleList(Head(config) for _ in range(config.members))
        self.form = FormCritic(config)
        self._encoder_options: dict[str, Any] = {}
        self._encoders: Encoders | None = None
        self.post_init()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike | None = None,
        *args: Any,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        feature_cache: str | os.PathLike | None = None,
        **kwargs: Any,
    ) -> "VQARReward":
        """Load the packaged reward, or one from a folder or the Hub.

        Args:
            device: By default the accelerator, if there is one.
            dtype: The backbone's. By default bfloat16 where the hardware has it. The head is always float32.
            feature_cache: A folder that keeps the backbone's outputs between runs.
            kwargs: As for any `transformers` model, such as `revision`, `token` and `local_files_only`.
        """
        name = str(PACKAGED if pretrained_model_name_or_path is None else pretrained_model_name_or_path)
        hub: dict[str, Any] = {key: kwargs[key] for key in ("cache_dir", "local_files_only", "token") if key in kwargs}
        options = {"dtype": encoder_dtype(dtype), "feature_cache": feature_cache, **hub}
        with loading("reward", name), torch.random.fork_rng(devices=[]):
            found, _ = VQARConfig.get_config_dict(name, **kwargs)
            if found.get("model_type") != VQARConfig.model_type:
                raise InputError(f"{name} holds no VQAR reward. Pass a folder that `vqar-reward train` wrote.")
            kwargs.update(dtype=torch.float32, use_safetensors=True, output_loading_info=True, **PLAIN_KERNELS)
            reward, info = super().from_pretrained(name, *args, **kwargs)
        if missing := info["missing_keys"]:
            raise InputError(f"{name} lacks the tensor {min(missing)}, so its scores would be random. Copy it again.")
        if reward.config.includes_backbone:
            inside = Path(kwargs.get("subfolder", ""), _BACKBONE)
            with loading("backbone", name):
                options["folder"] = local_folder(name, inside, revision=kwargs.get("revision"), **hub)
        reward._encoder_options = options
        return reward if "device_map" in kwargs else reward.to(choose_device(device))

    def save_pretrained(self, save_directory: str | os.PathLike, include_backbone: bool = False, **kwargs: Any) -> None:
        """Write `config.json`, `model.safetensors` and a model card. With its backbone, the folder loads offline."""
        if kwargs.pop("push_to_hub", False):  # transformers would upload the folder without its card.
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)
            kwargs = {}
        if Path(save_directory).is_file():  # transformers would only log this.
            raise InputError(f"{save_directory} is a file. Name a folder.")
        with whole_folder(Path(save_directory), "config.json") as draft:
            if include_backbone:
                self.encoders.copy_to(draft / _BACKBONE)
            self.config.includes_backbone = include_backbone
            super().save_pretrained(draft, **kwargs)
            (draft / "README.md").write_text(model_card(self.config), encoding="utf-8")

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | None = None,
        include_backbone: bool = False,
        subfolder: str | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Upload the reward with its own model card, to the branch `revision`. `kwargs` go to `HfApi.upload_folder`."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(Path(folder, subfolder or ""), include_backbone)
            return upload(folder, repo_id, private=private, token=token, revision=revision, **kwargs)

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return self._judge(photos, captions, progress).members.numpy().mean(1)

    def ensemble_logits(
        self, images: Images, captions: Captions, *, progress: bool = False, masked_labels: float = 0.0
    ) -> np.ndarray:
        """Each head's logit, (pairs, heads), with the best `masked_labels` share of the object labels hidden."""
        return self(images, captions, progress, int(masked_labels * self.config.object_labels)).members.numpy()

    def uncertainty(self, images: Images, captions: Captions, *, progress: bool = False) -> np.ndarray:
        """The standard deviation of each pair's logit over the ensemble of heads."""
        return self.ensemble_logits(images, captions, progress=progress).std(1)

    def explain(self, image: ImageLike, caption: str) -> Explanation:
        """The score's two parts, and how well the photo supports each word that claims something."""
        photo, claims = Photo.of(image), list(dict.fromkeys(content_words(normalise(caption))))
        members, faithfulness, form = (row[0] for row in self(photo, caption))
        with inference(self.device):
            vectors = self.encoders.texts([word_prompt(word) for word in claims])
            support = self.alignment.support(self.encoders.photos([photo])[0], vectors).tolist()
        return {
            "score": members.mean().sigmoid().item(),
            "uncertainty": members.std(correction=0).item(),
            "faithfulness": faithfulness.sigmoid().item(),
            "well_formedness": form.sigmoid().item(),
            "words": [{"word": w, "support": s, "supported": s >= 0.5} for w, s in zip(claims, support, strict=True)],
        }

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
        """The backbone's cosine, calibrated on the same ratings. It shares the backbone and its cached vectors."""
        config = self.config
        scale, bias = config.cosine_calibration
        return Cosine(self.encoders, Calibration(scale, bias, config.cosine_thresholds, config.calibration_photos))

    def forward(
        self, images: Images, captions: Captions, progress: bool = False, masked_labels: int = 0
    ) -> "Judgement":
        """The parts of each pair's logit, on the CPU. `masked_labels` hides each photo's best object labels."""
        members, faithfulness, form = self._judge(*as_pairs(images, captions), progress, masked_labels)
        return Judgement(self._calibrated(members), self._calibrated(faithfulness), form)

    def preload(self) -> "VQARReward":
        """Load the backbone now, and not at the first score."""
        _ = self.encoders
        return self

    @property
    def calibration(self) -> Calibration:
        config = self.config
        return Calibration(config.logit_scale, config.logit_bias, config.thresholds, config.trained_photos)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.config.to_json_string()} {self.encoders.identity}".encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    @property
    def encoders(self) -> Encoders:
        """The frozen backbone, on this model's device."""
        with _LOADING:
            if self._encoders is None or self._encoders.device != self.device:
                config = self.config
                self._encoders = Encoders(
                    config.backbone, config.backbone_revision, self.device, **self._encoder_options
                )
            return self._encoders

    @encoders.setter
    def encoders(self, encoders: Encoders) -> None:
        self._encoders = encoders

    @property
    def name(self) -> str:
        return "the packaged model" if self.name_or_path == str(PACKAGED) else self.name_or_path or "an unsaved model"

    @property
    def description(self) -> str:
        return f"{self.name}, on {self.encoders.description}"

    def _judge(self, photos: list[Photo], captions: list[str], progress: bool, masked_labels: int = 0) -> "Judgement":
        """Before calibration."""
        if not captions:
            return Judgement(torch.empty(0, len(self.heads)), torch.empty(0), torch.empty(0))
        # Each distinct pair is computed once, so that equal pairs tie exactly.
        pairs = list(zip(photos, map(normalise, captions), strict=True))
        rows = {key: row for row, key in enumerate(dict.fromkeys((photo.key, text) for photo, text in pairs))}
        by_key = {photo.key: photo for photo in photos}
        photos, texts = [by_key[key] for key, _ in rows], [text for _, text in rows]
        with inference(self.device):
            faithfulness = self._head_logits(photos, texts, progress, masked_labels)
            for row, pieces in enumerate(map(passages, texts)):
                if pieces:
                    faithfulness[row] += unrelated_penalty(self._head_logits([photos[row]] * len(pieces), pieces))
            form = self._form_logits(texts)
            parts = faithfulness + penalty(form)[:, None], faithfulness.mean(1), form
        order = [rows[photo.key, text] for photo, text in pairs]
        return Judgement(*(part.cpu()[order] for part in parts))

    def _head_logits(self, photos: list[Photo], texts: list[str], progress: bool = False, masked: int = 0) -> Tensor:
        chunks = (self.alignment(*chunk, masked) for chunk in self.encoders.pairs(photos, texts, progress))
        words = self.alignment.word_vectors
        return torch.cat([torch.stack([head(chunk, words) for head in self.heads], 1) for chunk in chunks])

    def _form_logits(self, texts: list[str]) -> Tensor:
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        batches = (self.encoders.form_tokens(distinct[start : start + 64]) for start in range(0, len(distinct), 64))
        logits = torch.cat([self.form(batch, self.encoders.embed) for batch in batches])
        places = {text: place for place, text in enumerate(distinct)}
        return logits[[places[text] for text in texts]]

    def _calibrated(self, logits: Tensor) -> Tensor:
        return self.config.logit_scale * logits + self.config.logit_bias

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process loads its own backbone."""
        return {**super().__getstate__(), "_encoders": None}


class Judgement(NamedTuple):
    """Logits, with one row for each pair."""

    members: Tensor  # each head's calibrated logit, with the form penalty
    faithfulness: Tensor  # their mean without it
    form: Tensor


AutoConfig.register(VQARConfig.model_type, VQARConfig)
AutoModel.register(VQARConfig, VQARReward)
