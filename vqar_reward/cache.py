"""Outputs of frozen encoders, kept by content so that nothing is encoded twice."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import joblib
import torch
from cachetools import LRUCache
from safetensors import SafetensorError
from safetensors.torch import load, save
from tqdm.auto import tqdm

from vqar_reward.files import whole_file
from vqar_reward.runtime import batched, prefetch

Item = TypeVar("Item")
_THREADS = min(16, joblib.cpu_count())  # that run `prepare`. The cap bounds their number on a large host.
_BATCHES_FOR_ONE_WAIT = 16  # More would mean fewer waits for the device, and more of its memory held.


class _Recent:
    """The most recently used tensors, as rows of one block. Kept one by one, they would fragment the heap."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._block = torch.empty(0, 0)
        self._rows: OrderedDict[str, int] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, name: str) -> torch.Tensor | None:
        with self._lock:
            if name not in self._rows:
                return None
            self._rows.move_to_end(name)
            return self._block[self._rows[name]].clone()

    def put(self, name: str, tensor: torch.Tensor) -> None:
        with self._lock, torch.inference_mode(False):  # A block made in that mode could not be written outside it.
            if (tensor.shape, tensor.dtype) != (self._block.shape[1:], self._block.dtype):
                self._block = tensor.new_empty(max(1, self._max_bytes // tensor.nbytes), *tensor.shape)
                self._rows.clear()
            if name not in self._rows:
                if len(self._rows) < len(self._block):
                    row = len(self._rows)
                else:
                    _, row = self._rows.popitem(last=False)  # The least recently used tensor gives up its row.
                self._rows[name] = row
                self._block[row] = tensor.detach()


class _RecentRagged:
    """The same for tensors that differ in shape."""

    def __init__(self, max_bytes: int) -> None:
        self._tensors: LRUCache[str, torch.Tensor] = LRUCache(max_bytes, getsizeof=attrgetter("nbytes"))
        self._lock = threading.Lock()

    def get(self, name: str) -> torch.Tensor | None:
        with self._lock:
            return self._tensors.get(name)

    def put(self, name: str, tensor: torch.Tensor) -> None:
        with self._lock:
            self._tensors[name] = tensor


class FeatureCache:
    """The most recently used tensors in memory and, given a folder, all of them on disk.

    `encoder` names everything that the features depend on, so different models can share one folder. With `ragged`,
    tensors may differ in shape, and come as a list that is already on the CPU.
    """

    def __init__(
        self, encoder: str, folder: str | Path | None = None, max_bytes: int = 64 << 20, ragged: bool = False
    ) -> None:
        self._folder = Path(folder) / _digest(encoder) if folder else None
        self._recent = _RecentRagged(max_bytes) if ragged else _Recent(max_bytes)

    def get(
        self,
        items: Sequence[Item],
        key: Callable[[Item], str],
        encode: Callable[[list], torch.Tensor | list[torch.Tensor]],
        batch_size: int,
        progress: str | None = None,
        prepare: Callable[[Item], Any] | None = None,
    ) -> list[torch.Tensor]:
        """One CPU tensor for each item. `encode` sees each unknown key once.

        Given `prepare`, such as decoding, threads do that ahead of `encode`, which gets the results.
        """
        keys = [_digest(key(item)) for item in items]
        distinct = dict(zip(keys, items, strict=True))
        features = {name: tensor for name in distinct if (tensor := self._recall(name)) is not None}
        missing = [name for name in distinct if name not in features]

        inputs: Iterator[Any] = (distinct[name] for name in missing)
        if prepare and len(missing) > 1:
            inputs = prefetch(prepare, inputs, 2 * batch_size, _THREADS)
        elif prepare:
            inputs = map(prepare, inputs)
        tensors = _on_host(map(encode, batched(inputs, batch_size)))
        with_progress = tqdm(tensors, progress, len(missing), disable=progress is None or not missing, delay=2)
        for name, tensor in zip(missing, with_progress, strict=True):
            features[name] = tensor.contiguous()
            self._recent.put(name, tensor)
            self._write(name, features[name])
        return [features[name] for name in keys]

    def __contains__(self, key: str) -> bool:
        return self._recall(_digest(key)) is not None

    def _recall(self, name: str) -> torch.Tensor | None:
        if (tensor := self._recent.get(name)) is not None or self._folder is None:
            return tensor
        try:
            tensor = load((self._folder / name).read_bytes())["features"]
        except (FileNotFoundError, SafetensorError):  # A damaged entry is only a miss.
            return None
        self._recent.put(name, tensor)
        return tensor

    def _write(self, name: str, tensor: torch.Tensor) -> None:
        if self._folder is not None:
            with whole_file(self._folder / name) as draft:  # Other processes must never see half a file.
                draft.write_bytes(save({"features": tensor}))


def _on_host(batches: Iterator[torch.Tensor | list[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Their rows. Copying from a device makes the host wait for it, so several batches are copied together."""
    pending: list[torch.Tensor] = []
    for batch in batches:
        if isinstance(batch, list) or batch.is_cpu:
            yield from batch
            continue
        pending.append(batch)
        if len(pending) == _BATCHES_FOR_ONE_WAIT:
            yield from torch.cat(pending).cpu()
            pending.clear()
    if pending:
        yield from torch.cat(pending).cpu()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]
