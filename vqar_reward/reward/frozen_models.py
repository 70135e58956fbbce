"""A reward's backbone and verifier, which its config names and which are loaded on first use."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from vqar_reward.frozen.backbone import Backbone
from vqar_reward.frozen.frozen_model import Frozen
from vqar_reward.frozen.verifier import Verifier
from vqar_reward.reward.config import VQARConfig

Model = TypeVar("Model", bound=Frozen)
_LOADING = threading.Lock()  # Threads that share a reward must share its models too.


@dataclass
class FrozenModels:
    """No module, so that they never enter the reward's state dict. They follow the reward to its device."""

    options: dict[str, Any] = field(default_factory=dict)  # the dtype, the feature cache and the Hub's settings
    skips_padding: bool = False
    copies: dict[str, Path] = field(default_factory=dict)  # by role, for a reward that was saved with its models
    loaded: dict[str, Any] = field(default_factory=dict)  # by role

    def backbone(self, config: VQARConfig, device: torch.device) -> Backbone:
        return self._load(
            Backbone.role, Backbone, config.backbone, config.backbone_revision, device, skips_padding=self.skips_padding
        )

    def plain_backbone(self, config: VQARConfig, device: torch.device) -> Backbone:
        """As it was published. Skipping the padding changes its weights, so it is then loaded a second time."""
        if not self.skips_padding:
            return self.backbone(config, device)
        return self._load("plain backbone", Backbone, config.backbone, config.backbone_revision, device)

    def verifier(self, config: VQARConfig, device: torch.device) -> Verifier:
        if config.verifier is None:
            raise AttributeError("Only a strict reward has a verifier.")
        options = {"question": config.verifier_question, "depth": config.verifier_depth}
        return self._load(Verifier.role, Verifier, config.verifier, config.verifier_revision, device, **options)

    def use(self, model: Frozen) -> None:
        """In place of the one that would be loaded."""
        self.loaded[model.role] = model

    def _load(
        self, slot: str, kind: type[Model], name: str, revision: str | None, device: torch.device, **options: Any
    ) -> Model:
        with _LOADING:
            if slot not in self.loaded or self.loaded[slot].device != device:
                folder = self.copies.get(kind.role)
                self.loaded[slot] = kind(name, revision, device, folder=folder, **self.options | options)
            return self.loaded[slot]

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process loads its own."""
        return vars(self) | {"loaded": {}}
