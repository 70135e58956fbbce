"""Score every row of a source into a journal, from which the outputs are then written.

The journal is a folder with one small file for each chunk of rows. Processes take turns at the chunks, and a chunk
whose file matches its photos, captions and reward is never scored again.
"""

import hashlib
import json
import logging
import math
import re
import shutil
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate import PartialState
from tqdm.auto import tqdm

from vqar_reward.data.images import Photo
from vqar_reward.data.sources import Record, Source
from vqar_reward.errors import InputError
from vqar_reward.files import claim, whole_file
from vqar_reward.runtime import batched
from vqar_reward.scorers.base import Scorer
from vqar_reward.text.words import checked

logger = logging.getLogger(__name__)

CHUNK_ROWS = 256
MAX_DOWNLOAD_BYTES = 50 << 20
_SHOWN_FAILURES = 10


class Scored(NamedTuple):
    record: Record
    logit: float  # NaN where the row failed
    error: str | None


@dataclass
class Job:
    source: Source
    journal: Path
    strict: bool = False
    fetch_urls: bool = False

    def run(self, reward: Scorer, processes: PartialState) -> None:
        """Score this process's chunks, and wait for the others."""
        identity, resumed = reward.fingerprint, 0
        with tqdm(desc="Scoring", unit=" rows", disable=not processes.is_main_process, delay=1) as bar:
            for number, records in enumerate(batched(self.source, CHUNK_ROWS)):
                if number % processes.num_processes == processes.process_index:
                    resumed += len(records) * self._score_chunk(reward, identity, number, records)
                bar.update(len(records))
        if resumed:
            logger.info("Kept the scores of %d rows from an interrupted run.", resumed)
        processes.wait_for_everyone()

    def __iter__(self) -> Iterator[Scored]:
        for number, records in enumerate(batched(self.source, CHUNK_ROWS)):
            for record, result in zip(records, json.loads(self._path(number).read_bytes())["results"], strict=True):
                yield Scored(record, math.nan, result) if isinstance(result, str) else Scored(record, result, None)

    def logits(self) -> np.ndarray:
        """One for each row. Reports the rows that failed, and raises if all did."""
        failures = 0

        def reported(row: Scored) -> float:
            nonlocal failures
            failures += row.error is not None
            if row.error and failures <= _SHOWN_FAILURES:
                logger.warning("%s: %s", row.record.where, row.error)
            return row.logit

        logits = np.fromiter(map(reported, self), np.float32)
        if failures == len(logits):
            self.forget()
            raise InputError(f"None of the {failures:,} rows could be scored. --images names the folder of the photos.")
        if failures:
            logger.warning("%d of %d rows failed. They have an empty score and an `error`.", failures, len(logits))
        return logits

    def photo(self, record: Record) -> Photo:
        if record.image is None:
            raise InputError("The image cell is empty. Name a photo.")
        if isinstance(record.image, list):
            raise InputError(f"The row has {len(record.image)} images, and a caption describes one. Keep one a row.")
        if isinstance(record.image, str):
            if not self.fetch_urls:
                raise InputError(f"{record.image} is a URL. Pass --fetch-urls to download it.")
            return Photo(_download(record.image), record.image)
        return Photo(record.image)

    def claim_journal(self) -> None:
        def is_journal(folder: Path) -> bool:
            return folder.is_dir() and all(re.fullmatch(r"\d+\.json|.*\.writing", p.name) for p in folder.iterdir())

        claim([self.journal], [self.source], is_journal)

    def forget(self) -> None:
        shutil.rmtree(self.journal)

    def _path(self, number: int) -> Path:
        return self.journal / f"{number}.json"

    def _score_chunk(self, reward: Scorer, identity: str, number: int, records: list[Record]) -> bool:
        """Whether the chunk was there already."""
        photos: dict[Path | str, Photo] = {}
        pairs = [self._pair(record, photos) for record in records]
        content = [pair if isinstance(pair, str) else (pair[0].key, pair[1]) for pair in pairs]
        fingerprint = hashlib.sha256(json.dumps([identity, content]).encode()).hexdigest()
        path = self._path(number)
        saved = json.loads(path.read_bytes()) if path.exists() else {}
        known = saved.get("fingerprint") == fingerprint
        if known:
            results = saved["results"]
        else:
            scores = iter(_logits(reward, [pair for pair in pairs if not isinstance(pair, str)]))
            results = [pair if isinstance(pair, str) else next(scores) for pair in pairs]
            with whole_file(path) as draft:
                draft.write_text(json.dumps({"fingerprint": fingerprint, "results": results}))
        for record, result in zip(records, results, strict=True) if self.strict else ():
            if isinstance(result, str):
                raise InputError(f"{record.where}: {result} Without --strict, the job goes on past such rows.")
        return known

    def _pair(self, record: Record, photos: dict[Path | str, Photo]) -> tuple[Photo, str] | str:
        """The row's photo and caption, or what is wrong with them. `photos` saves reading one twice."""
        if record.caption is None:
            return "The row has no caption. Add one, or name the column with --caption-column."
        try:
            checked(record.caption)
            name = record.image if isinstance(record.image, Path | str) else record.where
            if name not in photos:
                photo = self.photo(record)
                photo.check()
                photos[name] = photo
        except InputError as error:
            return str(error)
        return photos[name], record.caption


def _logits(reward: Scorer, pairs: list[tuple[Photo, str]]) -> list[float | str]:
    """A file that is cut short fails only when it is decoded, so halve the batch until it stands alone."""
    try:
        return reward.logits([photo for photo, _ in pairs], [caption for _, caption in pairs]).tolist()
    except InputError as error:
        half = len(pairs) // 2
        return _logits(reward, pairs[:half]) + _logits(reward, pairs[half:]) if half else [str(error)]


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read(MAX_DOWNLOAD_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"{url} could not be downloaded: {error}.") from None
    if len(content) > MAX_DOWNLOAD_BYTES:
        raise InputError(f"{url} is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MB. Resize it.")
    return content
