"""A reward on the disk and on the Hub, and the frozen models that it names."""

import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from safetensors.torch import load_file, save_file

from vqar_reward.errors import InputError, loading
from vqar_reward.files import newest_whole, read_json, whole_model
from vqar_reward.hub import local_folder, upload
from vqar_reward.internals import OwnWeights
from vqar_reward.runtime import PLAIN_KERNELS, choose_device, encoder_dtype
from vqar_reward.scorers.encoders import Encoders
from vqar_reward.scorers.frozen import Frozen
from vqar_reward.scorers.verifier import Verifier
from vqar_reward.scorers.vqar.card import model_card
from vqar_reward.scorers.vqar.config import VQARConfig

PACKAGED = Path(__file__).parents[2] / "pretrained"
# The packaged strict reward is the fast one and a few more tensors. Its folder holds only those.
PACKAGED_STRICT = Path(__file__).parents[2] / "pretrained" / "strict"

Model = TypeVar("Model", bound=Frozen)
_LOADING = threading.Lock()


class Stored(OwnWeights):
    """The weights are the head's only. The frozen models are loaded on first use, on the head's device."""

    config_class = VQARConfig
    config: VQARConfig
    _skips_padding = False

    def __init__(self, config: VQARConfig) -> None:
        super().__init__(config)
        self._frozen: dict[str, Any] = {}  # by role
        self._frozen_options: dict[str, Any] = {}
        self._copies: dict[str, Path] = {}  # of a reward that was saved with them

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
            dtype: The frozen models'. By default bfloat16 where the hardware has it. The head is always float32.
            feature_cache: A folder that keeps the frozen models' outputs between runs.
            unpadded: Read a short caption in under half the time, with slightly different scores. It is not saved.
            kwargs: As for any `transformers` model, such as `revision`, `token` and `local_files_only`.
        """
        name = str(PACKAGED if pretrained_model_name_or_path is None else pretrained_model_name_or_path)
        name = name if Path(name).is_dir() else str({"fast": PACKAGED, "strict": PACKAGED_STRICT}.get(name, name))
        hub: dict[str, Any] = {key: kwargs[key] for key in ("cache_dir", "local_files_only", "token") if key in kwargs}
        options = {"dtype": encoder_dtype(dtype), "feature_cache": feature_cache, **hub}
        folder = Path(name, kwargs.get("subfolder") or "")
        if (newest := newest_whole(folder)) != folder:  # A save was cut short.
            kwargs["subfolder"] = newest.relative_to(name).as_posix()
        with loading("reward", name), torch.random.fork_rng(devices=[]):
            found, _ = VQARConfig.get_config_dict(name, **kwargs)
            if found.get("model_type") != VQARConfig.model_type:
                raise InputError(f"{name} holds no VQAR reward. Pass a folder that `vqar-reward train` wrote.")
            kwargs.update(dtype=torch.float32, use_safetensors=True, output_loading_info=True, **PLAIN_KERNELS)
            source: str | None = name
            if (Path(name) / "added.safetensors").is_file():
                weights = load_file(Path(name).parent / "model.safetensors") | load_file(
                    Path(name, "added.safetensors")
                )
                source, kwargs["state_dict"], kwargs["config"] = None, weights, VQARConfig.from_pretrained(name)
            reward, info = super().from_pretrained(source, *args, **kwargs)
        if missing := info["missing_keys"]:
            raise InputError(f"{name} lacks the tensor {min(missing)}, so its scores would be random. Copy it again.")
        _forget_reversed_cosine(reward.config)
        reward.name_or_path, reward._frozen_options, reward._skips_padding = name, options, unpadded
        for role in reward._roles if reward.config.includes_backbone else ():
            with loading(role, name):
                inside = Path(kwargs.get("subfolder", ""), role)
                reward._copies[role] = local_folder(name, inside, revision=kwargs.get("revision"), **hub)
        return reward if "device_map" in kwargs else reward.to(choose_device(device))

    def save_pretrained(
        self, save_directory: str | os.PathLike, include_backbone: bool | None = None, **kwargs: Any
    ) -> None:
        """Write `config.json`, `model.safetensors` and a model card.

        With `include_backbone`, which takes in a strict reward's verifier too, the folder loads offline. By default it
        does so if this reward came from such a folder, or if the reward that it held did.
        """
        if kwargs.pop("push_to_hub", False):  # transformers would upload the folder without its card.
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)
            kwargs = {}
        if Path(save_directory).is_file():  # transformers would only log this.
            raise InputError(f"{save_directory} is a file. Name a folder.")
        folder = Path(save_directory).absolute()
        held = newest_whole(folder)
        if include_backbone is None:
            # The copies may be the only ones left of the models that the config names.
            include_backbone = bool(self._copies or read_json(held / "config.json").get("includes_backbone"))
        with whole_model(folder, "config.json") as draft:
            for model in self.frozen_models if include_backbone else ():
                model.copy_to(draft / model.role)
            self.config.includes_backbone = include_backbone
            super().save_pretrained(draft, **kwargs)
            (draft / "README.md").write_text(model_card(self.config), encoding="utf-8")
        for role in [role for role, copy in self._copies.items() if copy.parent == held != folder]:
            self._copies[role] = folder / role  # They have moved.
            self._frozen.pop(role, None)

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

    def preload(self) -> Self:
        """Load the frozen models now, and not at the first score."""
        _ = self.frozen_models
        return self

    def share_backbone(self, other: "Stored") -> Self:
        """Use `other`'s loaded backbone and its cached vectors, if both name the same one and read text alike."""
        if (self.config.backbone, self._skips_padding) == (other.config.backbone, other._skips_padding):
            self.encoders = other.encoders
        return self

    def load_frozen_as(self, other: "Stored", roles: list[str]) -> None:
        """On another device or in another process, load these frozen models from where `other` does."""
        self._frozen_options, self._skips_padding = other._frozen_options, other._skips_padding
        self._copies = {role: folder for role, folder in other._copies.items() if role in roles}

    @property
    def encoders(self) -> Encoders:
        config = self.config
        return self._model_of(Encoders, config.backbone, config.backbone_revision, skips_padding=self._skips_padding)

    @encoders.setter
    def encoders(self, encoders: Encoders) -> None:
        self._frozen[encoders.role] = encoders

    @property
    def plain_encoders(self) -> Encoders:
        """The backbone as it was published. Unpadded text changes its weights, so such a reward loads it again."""
        if not self._skips_padding:
            return self.encoders
        return self._model_of(Encoders, self.config.backbone, self.config.backbone_revision, slot="plain backbone")

    @property
    def verifier(self) -> Verifier:
        config = self.config
        if config.verifier is None:
            raise AttributeError("Only a strict reward has a verifier.")
        asking: dict[str, Any] = {"question": config.verifier_question, "depth": config.verifier_depth}
        return self._model_of(Verifier, config.verifier, config.verifier_revision, **asking)

    @verifier.setter
    def verifier(self, verifier: Verifier) -> None:
        self._frozen[verifier.role] = verifier

    @property
    def frozen_models(self) -> list[Frozen]:
        return [self.encoders, self.verifier] if self.config.verifier else [self.encoders]

    @property
    def digest(self) -> str:
        """Of the config, the weights and the frozen models."""
        identities = " ".join(model.identity for model in self.frozen_models)
        digest = hashlib.sha256(f"{self.config.to_json_string()} {identities}".encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    @property
    def _roles(self) -> list[str]:
        return [Encoders.role, Verifier.role] if self.config.verifier else [Encoders.role]

    def _model_of(self, kind: type[Model], name: str, revision: str | None, slot: str = "", **options: Any) -> Model:
        slot = slot or kind.role
        with _LOADING:
            if slot not in self._frozen or self._frozen[slot].device != self.device:
                copy = self._copies.get(kind.role)
                self._frozen[slot] = kind(name, revision, self.device, folder=copy, **self._frozen_options | options)
            return self._frozen[slot]

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process loads its own frozen models."""
        return {**super().__getstate__(), "_frozen": {}}


def _forget_reversed_cosine(config: VQARConfig) -> None:
    """Earlier releases could fit a falling line to the baseline. The ratings to fit a rising one on are not stored."""
    if config.cosine_calibration[0] <= 0:
        config.cosine_calibration = [1.0, 0.0]
        config.cosine_thresholds = {}
        config.provenance.get("test", {}).pop("cosine", None)


def save_as_addition(strict: Stored, folder: Path) -> None:
    """Write a strict reward inside the folder of the fast one that it was made from, without their shared tensors."""
    shared = load_file(folder.parent / "model.safetensors")
    weights = strict.state_dict()
    added = {name: tensor.cpu() for name, tensor in weights.items()}
    added = {name: tensor for name, tensor in added.items() if name not in shared or not tensor.equal(shared[name])}
    if any(name.startswith("heads.") for name in added):
        raise InputError(f"This reward's heads are not those of {folder.parent}. Train it with --freeze-heads.")
    strict.save_pretrained(folder)
    save_file(added, folder / "added.safetensors")
    (folder / "model.safetensors").unlink()
