"""`VQARReward`, the one class that users meet."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from huggingface_hub import HfApi, snapshot_download
from scipy.special import expit
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedModel

from vqar_reward import reranking
from vqar_reward.data.images import ImageLike, Photo
from vqar_reward.data.pairs import as_pairs, as_photos
from vqar_reward.data.text import content_words, normalise
from vqar_reward.data.writing import batched
from vqar_reward.errors import InputError, loading
from vqar_reward.model.alignment import Alignment, word_prompt
from vqar_reward.model.card import model_card
from vqar_reward.model.config import VQARConfig
from vqar_reward.model.encoders import Encoders, choose_device, encoder_dtype
from vqar_reward.model.form import FormCritic, penalty
from vqar_reward.model.head import Head
from vqar_reward.model.passages import passages, unrelated_penalty
from vqar_reward.trl_reward import TRLReward

PACKAGED = Path(__file__).with_name("pretrained")

Images = ImageLike | Sequence[ImageLike]
Captions = str | Sequence[str]

_BACKBONE = "backbone"  # the subfolder of a reward that was saved with it
_LOADING = threading.Lock()


class Ranked(TypedDict):
    index: int
    caption: str
    score: float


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


class VQARReward(PreTrainedModel):
    """The probability that a person accepts a caption for a photo, with no reference caption.

        reward = VQARReward.from_pretrained()
        reward.score("dog.jpg", ["A dog catches a ball.", "A cat sleeps."])

    An image is a path, a PIL image, bytes, an array or a `datasets` image cell. `images` and `captions` are lists
    of equal length, or one image goes with many captions. A score depends on its pair alone, and one instance can
    serve many threads. The weights are the head's only; the frozen backbone is loaded on first use.
    """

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
            kwargs.update(dtype=torch.float32, use_safetensors=True, output_loading_info=True)
            reward, info = super().from_pretrained(name, *args, **kwargs)
        if missing := info["missing_keys"]:
            raise InputError(f"{name} lacks the tensor {min(missing)}, so its scores would be random. Copy it again.")
        if reward.config.includes_backbone:
            with loading("backbone", name):
                wanted = {"revision": kwargs.get("revision"), "allow_patterns": f"{_BACKBONE}/*", **hub}
                root = name if Path(name).is_dir() else snapshot_download(name, **wanted)
            options["folder"] = Path(root, kwargs.get("subfolder", ""), _BACKBONE).absolute()
        reward._encoder_options = options
        return reward if "device_map" in kwargs else reward.to(choose_device(device))

    def save_pretrained(self, save_directory: str | os.PathLike, include_backbone: bool = False, **kwargs: Any) -> None:
        """Write `config.json`, `model.safetensors` and a model card. With its backbone, the folder loads offline."""
        if Path(save_directory).is_file():  # transformers would only log this.
            raise InputError(f"{save_directory} is a file. Name a folder.")
        if include_backbone:
            self.encoders.copy_to(Path(save_directory, _BACKBONE))
        self.config.includes_backbone = include_backbone
        super().save_pretrained(save_directory, **kwargs)
        Path(save_directory, "README.md").write_text(model_card(self.config), encoding="utf-8")

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None, **kwargs: Any) -> Any:
        """Upload the reward with its own model card. `kwargs` go to `HfApi.upload_folder`."""
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return api.upload_folder(repo_id=repo_id, folder_path=folder, **kwargs)

    def score(self, images: Images, captions: Captions, *, progress: bool = False) -> np.ndarray:
        """For each pair, the calibrated probability that a person says "good"."""
        return expit(self.logits(images, captions, progress=progress))

    def logits(
        self, images: Images, captions: Captions, *, pessimism: float = 0.0, progress: bool = False
    ) -> np.ndarray:
        """Scores before the sigmoid, less `pessimism` times their `uncertainty`."""
        members = self(images, captions, progress).members.numpy()
        return members.mean(1) - pessimism * members.std(1)

    def uncertainty(self, images: Images, captions: Captions, *, progress: bool = False) -> np.ndarray:
        """The standard deviation of each pair's logit over the ensemble of heads."""
        return self(images, captions, progress).members.numpy().std(1)

    def rank(self, image: ImageLike, captions: Sequence[str], top_k: int | None = None) -> list[Ranked]:
        """One photo's captions, best first. Ties keep their order."""
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k must be 1 or more, got {top_k}.")
        captions = [captions] if isinstance(captions, str) else list(captions)
        logits = self.logits(Photo.of(image), captions)
        order = np.argsort(-logits, kind="stable")[:top_k].tolist()
        return [{"index": at, "caption": captions[at], "score": float(expit(logits[at]))} for at in order]

    def best_captions(
        self,
        captioner: Any,
        processor: Any,
        images: Images,
        num_candidates: int = 8,
        *,
        likelihood_weight: float = reranking.LIKELIHOOD_WEIGHT,
        threshold: float | None = None,
        prompt: str | None = None,
        batch_size: int = 8,
        **generate_options: Any,
    ) -> list[reranking.Choice]:
        """Generate beams for each photo, and return its best caption with the scored alternatives.

        Args:
            likelihood_weight: Adds this much of the captioner's mean log-probability of a token to each logit.
            threshold: Abstain, with a caption of None, where no candidate scores this much.
            prompt: A text prefix for BLIP, or the user's message for a chat model.
            generate_options: For the captioner's `generate`. `do_sample=True` draws samples in place of beams.
        """
        if min(num_candidates, batch_size) < 1:
            raise InputError(f"num_candidates and batch_size must be 1 or more, got {num_candidates}, {batch_size}.")
        choices = []
        for photos in batched(as_photos(images), batch_size):
            written = reranking.generate(captioner, processor, photos, num_candidates, prompt, **generate_options)
            choices += reranking.choose(self, photos, *written, likelihood_weight, threshold)
        return choices

    def rerank(
        self,
        images: Images,
        generated: Any,
        processor: Any = None,
        *,
        prompt_length: int | None = None,
        likelihood_weight: float = 0.0,
        threshold: float | None = None,
    ) -> list[reranking.Choice]:
        """As `best_captions`, for the output of `generate(num_return_sequences=N)` or its decoded texts.

        `prompt_length` tokens are cut from the start of each sequence. A chat model needs it.
        """
        written = reranking.read_generated(generated, processor, prompt_length)
        return reranking.choose(self, as_photos(images), *written, likelihood_weight, threshold)

    def explain(self, image: ImageLike, caption: str) -> Explanation:
        """The score's two parts, and how well the photo supports each word that claims something."""
        photo, claims = Photo.of(image), list(dict.fromkeys(content_words(normalise(caption))))
        members, faithfulness, form = (row[0] for row in self(photo, caption))
        with self._inference():
            vectors = self.encoders.texts([word_prompt(word) for word in claims])
            support = self.alignment.support(self.encoders.photos([photo])[0], vectors).tolist()
        return {
            "score": members.mean().sigmoid().item(),
            "uncertainty": members.std(correction=0).item(),
            "faithfulness": faithfulness.sigmoid().item(),
            "well_formedness": form.sigmoid().item(),
            "words": [{"word": w, "support": s, "supported": s >= 0.5} for w, s in zip(claims, support, strict=True)],
        }

    def drift(self, captions: Sequence[str]) -> float:
        """The distance, in standard deviations, from the mean training caption to the mean of `captions`."""
        with self._inference():
            places = self.alignment.places(self.encoders.texts([normalise(caption) for caption in captions]))
        return places.mean(0).norm().item()

    def as_trl_reward(self, pessimism: float = 0.0) -> TRLReward:
        """A plain callable for TRL's `reward_funcs`. It gives logits, since probabilities saturate on good captions."""
        return TRLReward(self, pessimism)

    def forward(
        self, images: Images, captions: Captions, progress: bool = False, masked_labels: int = 0
    ) -> "Judgement":
        """The parts of each pair's logit, on the CPU. `masked_labels` hides each photo's best object labels."""
        photos, texts = as_pairs(images, captions)
        if not texts:
            return Judgement(torch.empty(0, len(self.heads)), torch.empty(0), torch.empty(0))
        # Each distinct pair is computed once, so that equal pairs tie exactly.
        pairs = list(zip(photos, texts, strict=True))
        rows = {key: row for row, key in enumerate(dict.fromkeys((photo.key, text) for photo, text in pairs))}
        by_key = {photo.key: photo for photo in photos}
        photos, texts = [by_key[key] for key, _ in rows], [text for _, text in rows]
        with self._inference():
            faithfulness = self._head_logits(photos, texts, progress, masked_labels)
            for row, pieces in enumerate(map(passages, texts)):
                if pieces:
                    faithfulness[row] += unrelated_penalty(self._head_logits([photos[row]] * len(pieces), pieces))
            form = self._form_logits(texts)
            members = self._calibrated(faithfulness + penalty(form)[:, None])
            parts = members, self._calibrated(faithfulness.mean(1)), form
        order = [rows[photo.key, text] for photo, text in pairs]
        return Judgement(*(part.cpu()[order] for part in parts))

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
        """The reward and its backbone, for reports."""
        revision = f" at {self.config.backbone_revision[:7]}" if self.config.backbone_revision else ""
        return f"{self.name}, on {self.config.backbone}{revision} in {str(self.encoders.dtype).removeprefix('torch.')}"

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

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """A caller's mixed precision must not reach the head."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def _init_weights(self, module: nn.Module) -> None:
        """Keep torch's own initialisation."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "VQARReward":
        """Follow a move to another device, but stay float32 under `half()` or `to(dtype)`."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(keeping_dtype, recurse)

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
