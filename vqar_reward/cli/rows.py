"""What the commands that read captions share: their options, and running a job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from vqar_reward.cli import options
from vqar_reward.errors import InputError

if TYPE_CHECKING:
    from vqar_reward.data.sources import Source
    from vqar_reward.jobs.scoring import Job
    from vqar_reward.scorers.base import Scorer

SOURCES = "A table, a COCO file, a folder of photos with captions, or a Hub dataset."
Pairs = Annotated[str, Argument(help=SOURCES)]
Output = Annotated[Path, Option(help="A .csv, .tsv, .jsonl or .parquet file.")]
Gallery = Annotated[Path | None, Option(help="Also write an HTML gallery of the best and worst pairs here.")]


@dataclass
class Layout:
    images: options.Images = None
    image_column: Annotated[str | None, Option(help="Default: image or file_name.")] = None
    caption_column: Annotated[str | None, Option(help="Default: caption, captions or text.")] = None
    split: Annotated[str, Option(help="Of a Hub dataset or a Flickr8k folder.")] = "train"
    dataset_config: Annotated[str | None, Option(help="Of a Hub dataset.")] = None

    def source(self, name: str) -> "Source":
        from vqar_reward.data.sources import Source

        return Source(name, self.images, self.split, self.dataset_config, self.image_column, self.caption_column)


@dataclass
class Reading(Layout):
    strict: Annotated[bool, Option("--strict", help="Stop at the first bad row.")] = False
    fetch_urls: Annotated[bool, Option("--fetch-urls", help="Download photos that are given as URLs.")] = False
    model: options.Model = None
    device: options.Device = None
    dtype: options.Dtype = None
    feature_cache: Annotated[Path | None, Option(help="A folder that keeps the backbone's outputs.")] = None

    def load_reward(self, device: Any = None) -> "Scorer":
        from vqar_reward import load_reward

        return load_reward(self.model, device=self.device or device, dtype=self.dtype, feature_cache=self.feature_cache)


def with_source(command: Callable[..., None]) -> Callable[..., None]:
    return options.spread(command, "layout", Layout, Layout.__annotations__)


def with_reading(command: Callable[..., None]) -> Callable[..., None]:
    return options.spread(command, "reading", Reading, Layout.__annotations__ | Reading.__annotations__)


def check_outputs(pairs: str, *tables: Path | None, gallery: Path | None = None) -> None:
    from vqar_reward.data.writing import check_output

    for path in filter(None, tables):
        check_output(path)
    paths = [Path(path).resolve() for path in (pairs, *tables, gallery) if path]
    if len(set(paths)) < len(paths):
        raise InputError("The input and each output must be different files. Choose another name.")
    source, *outputs = paths
    for path in outputs:
        if source in path.parents and (path.stem == "metadata" or path.suffix.lower() == ".parquet"):
            raise InputError(f"{path} would be read as part of the input folder. Write it outside {pairs}.")


@contextmanager
def scored(journals: Mapping[str, Path], reading: Reading) -> Iterator[tuple[Sequence["Job"], "Scorer"]]:
    """Score each source into its journal, which is kept until the block has written the outputs.

    Every process scores, and only the main one enters the block.
    """
    import torch
    from accelerate import PartialState

    jobs = [_checked_job(source, journal, reading) for source, journal in journals.items()]
    processes = PartialState(cpu=reading.device == "cpu" or not torch.accelerator.is_available())
    reward = reading.load_reward(processes.device)
    for job in jobs:
        job.run(reward, processes)
    if not processes.is_main_process:
        raise SystemExit(0)
    yield jobs, reward
    for job in jobs:
        job.forget()


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def _checked_job(name: str, journal: Path, reading: Reading) -> "Job":
    """Most faults of a whole file show in its first row, before any model is loaded."""
    from vqar_reward.jobs.scoring import Job

    source = reading.source(name)
    if next(iter(source), None) is None:
        raise InputError(f"{name} has no rows. It needs an image and a caption in each.")
    if all(record.caption is None for record in source):
        raise InputError(
            f"{name} has no captions. Name their column with --caption-column, or put a .txt by each photo."
        )
    return Job(source, journal, reading.strict, reading.fetch_urls)
