"""Outputs of frozen encoders, kept by content so that nothing is encoded twice."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import joblib
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from tqdm.auto import tqdm

from vqar_reward.files import whole_file
from vqar_reward.runtime import ahead

Item = TypeVar("Item")
_THREADS = min(16, joblib.cpu_count())


class FeatureCache:
    """The most recently used tensors in memory and, given a folder, all of them on disk.

    `encoder` names everything that the features depend on, so different models can share one folder.
    """

    def __init__(self, encoder: str, folder: str | Path | None = None, max_bytes: int = 64 << 20) -> None:
        self._folder = Path(folder) / _digest(encoder) if folder else None
        self._recent: OrderedDict[str, torch.Tensor] = OrderedDict()
        self._free_bytes = max_bytes
        self._lock = threading.Lock()

    def get(
        self,
        items: Sequence[Item],
        key: Callable[[Item], str],
        encode: Callable[[list], torch.Tensor],
        batch_size: int,
        progress: str | None = None,
        prepare: Callable[[Item], Any] | None = None,
    ) -> list[torch.Tensor]:
        """One CPU tensor for each item. `encode` sees each unknown key once.

        Given `prepare`, such as decoding, threads do that ahead of `encode`, which gets the results.
        """
        keys = [_digest(key(item)) for item in items]
        distinct = dict(zip(keys, items, strict=True))
        found = {name: tensor for name in distinct if (tensor := self._recall(name)) is not None}
        missing = [name for name in distinct if name not in found]
        inputs: Iterator[Any] = (distinct[name] for name in missing)
        if prepare:
            inputs = ahead(prepare, inputs, 2 * batch_size, _THREADS) if len(missing) > 1 else map(prepare, inputs)
        with tqdm(total=len(missing), desc=progress, disable=progress is None or not missing, delay=2) as bar:
            for start in range(0, len(missing), batch_size):
                batch = missing[start : start + batch_size]
                for name, tensor in zip(batch, encode(list(islice(inputs, len(batch)))).cpu(), strict=True):
                    found[name] = tensor.clone(memory_format=torch.contiguous_format)
                    self._remember(name, found[name])
                    self._write(name, found[name])
                bar.update(len(batch))
        return [found[name] for name in keys]

    def _recall(self, name: str) -> torch.Tensor | None:
        with self._lock:
            if name in self._recent:
                self._recent.move_to_end(name)
                return self._recent[name]
        if self._folder is None:
            return None
        try:
            tensor = load((self._folder / name).read_bytes())["features"]
        except (FileNotFoundError, SafetensorError):  # A damaged entry is only a miss.
            return None
        self._remember(name, tensor)
        return tensor

    def _remember(self, name: str, tensor: torch.Tensor) -> None:
        with self._lock:
            if name not in self._recent:
                self._recent[name] = tensor
                self._free_bytes -= tensor.nbytes
            while self._free_bytes < 0:
                self._free_bytes += self._recent.popitem(last=False)[1].nbytes

    def _write(self, name: str, tensor: torch.Tensor) -> None:
        if self._folder is not None:
            with whole_file(self._folder / name) as draft:  # Other processes must never see half a file.
                draft.write_bytes(save({"features": tensor}))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]
