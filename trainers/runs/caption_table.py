"""What the scripts that caption photos into a table share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vqar_reward.captioning.generation import generate
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.tuning import Tuning, tuning_of
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.writing import reserve_table, write_rows
from vqar_reward.files import whole_output
from vqar_reward.runtime import batched, choose_device
from vqar_trainers.core.trainer_config import IMAGE_SPLITTING, PROMPT, option


@dataclass(kw_only=True)
class CaptionArguments:
    prompt: str | None = option(None, PROMPT)
    max_new_tokens: int | None = option(None, "The most tokens in a caption. By default 32, or by sentence 96.")
    image_splitting: bool = option(False, IMAGE_SPLITTING)

    @property
    def generate_options(self) -> dict[str, Any]:
        limit = {} if self.max_new_tokens is None else {"max_new_tokens": self.max_new_tokens}
        return {"prompt": self.prompt, "image_splitting": self.image_splitting} | limit


class CaptionTable:
    """The photos and the output are checked at once, before any model is loaded."""

    def __init__(
        self, source: str, output: str, columns: list[str], images: str | None = None, limit: int | None = None
    ) -> None:
        """`columns` follow `image` and `caption`."""
        self._output = Path(output)
        self._columns = ["image", "caption", *columns]
        self._tuning: Tuning | None = None  # of all the captioners that write into it
        reserve_table(self._output, [source])
        self.photos = [example.photo for example in islice(load_photo_set(source, images=images), limit)]
        for photo in self.photos:
            photo.check()

    def batches(self, name: str, size: int = 8) -> Iterator[tuple[Any, Any, list[Photo]]]:
        """The captioner of that name and its processor, with each batch of photos."""
        captioner, processor = load_captioner(name)
        if tuning := tuning_of(name):
            self._tuning = tuning.after(self._tuning)
        captioner.to(choose_device(None))
        return ((captioner, processor, batch) for batch in batched(tqdm(self.photos, desc=name), size))

    def captions(
        self, name: str, decodings: dict[str, dict[str, Any]], size: int = 8, prompt: str | None = None, **shared: Any
    ) -> Iterator[tuple[Photo, str, str]]:
        """Each photo with each caption, and the name of the options for `generate` that wrote it."""
        for captioner, processor, batch in self.batches(name, size):
            for decoding, options in decodings.items():
                count = options.get("num_return_sequences", 1)
                captions, _ = generate(captioner, processor, batch, count, prompt, **shared, **options)
                for index, caption in enumerate(captions):
                    yield batch[index // count], caption, decoding

    def write(self, rows: Sequence[tuple[str, Any]]) -> None:
        """Each row is a photo's name and its further cells. What its captioner was tuned on is added, for `compare`."""
        origins = {photo.name: self._tuning.cells(photo) for photo in self.photos} if self._tuning else {}
        table = [{"image": str(Path(name).absolute()), **cells, **origins.get(name, {})} for name, cells in rows]
        with whole_output(self._output) as draft:
            write_rows(draft, lambda: table, dict.fromkeys(self._columns, ""))


def sampling(temperature: float, count: int = 1) -> dict[str, Any]:
    """Options for `generate` that draw from the whole distribution, or are greedy at temperature 0."""
    options = {"do_sample": True, "temperature": temperature, "top_k": 0, "num_return_sequences": count}
    return options if temperature else {}
