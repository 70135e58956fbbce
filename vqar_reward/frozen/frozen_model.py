"""What a frozen pretrained model needs: its files, its precision and a cache for its outputs."""

import hashlib
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from vqar_reward.cache import FeatureCache
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import loading
from vqar_reward.runtime import fast_dtype


class Frozen:
    """A plain object rather than a module, so that it never enters a reward's state dict.

    `folder` holds a copy to load in place of `name`. A subclass loads its model in `_load`.
    """

    role = "model"  # for messages
    photo_needs: PhotoNeeds

    def __init__(
        self,
        name: str,
        revision: str | None,
        device: torch.device,
        dtype: torch.dtype | None = None,
        feature_cache: str | Path | None = None,
        folder: Path | None = None,
        **hub_options: Any,
    ) -> None:
        self.name = name
        self.device = device
        self.dtype = dtype or fast_dtype(device)
        source = str(folder or name)
        self.options = {"dtype": dtype, "feature_cache": feature_cache, **hub_options}  # to load another alike
        self._is_local = Path(source).is_dir()
        self._feature_cache = feature_cache
        with loading(self.role, source):
            self._folder = Path(cached_file(source, "config.json", revision=revision, **hub_options)).parent
            # The Hub's cache names each snapshot's folder by its commit.
            self.revision = revision if self._is_local else self._folder.name
            self._load(source, revision=self.revision, **hub_options)

    @property
    def identity(self) -> str:
        """All that its outputs depend on."""
        return self._files_identity

    @cached_property
    def _files_identity(self) -> str:
        """The files of a local folder can be replaced, so they count by content."""
        if not self._is_local:
            return f"{self.name}@{self.revision} {self.dtype}"
        digest = hashlib.sha256()
        for path in self._files():
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return f"{digest.hexdigest()} {self.dtype}"

    @property
    def description(self) -> str:
        revision = f" at {self.revision[:7]}" if self.revision else ""
        return f"{self.name}{revision} in {str(self.dtype).removeprefix('torch.')}"

    def copy_to(self, folder: Path) -> None:
        """Its files as they were published, whatever dtype it runs in."""
        folder.mkdir(parents=True, exist_ok=True)
        for path in self._files():
            shutil.copyfile(path, folder / path.name)

    def _load(self, source: str, **options: Any) -> None:
        raise NotImplementedError

    def _cache(self, kind: str, **options: Any) -> FeatureCache:
        encoder = f"{self._files_identity} {kind}" if self._feature_cache else kind
        return FeatureCache(encoder, self._feature_cache, **options)

    def _files(self) -> list[Path]:
        return sorted(path for path in self._folder.iterdir() if path.is_file())
