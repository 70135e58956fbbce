"""What the commands that read captions share: their options, and running a job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from vqar_reward.cli import options
from vqar_reward.errors import InputError
from vqar_reward.files import claim

if TYPE_CHECKING:
    from vqar_reward.data.sources import Source
    from vqar_reward.jobs.scoring import Job
    from vqar_reward.scorers.base import Scorer

SOURCES = "A table, a JSON file, a folder of photos with captions, or a Hub dataset."
Pairs = Annotated[str, Argument(help=SOURCES)]
Output = Annotated[Path, Option(help="A .csv, .tsv, .jsonl or .parquet file.")]
Gallery = Annotated[Path | None, Option(help="Also write an HTML gallery of the best and worst pairs here.")]


@dataclass
class Layout(options.Columns):
    split: Annotated[str | None, Option(help="Default: train for Flickr8k or the Hub, and otherwise all.")] = None
    dataset_config: Annotated[str | None, Option(help="Of a Hub dataset.")] = None
    one_caption_per_file: Annotated[
        bool, Option("--one-caption-per-file", help="A .txt beside a photo is one caption, and not one on each line.")
    ] = False

    def source(self, name: str | Path, **more: Any) -> "Source":
        whole = self.one_caption_per_file
        return super().source(name, split=self.split, config=self.dataset_config, one_caption_per_file=whole, **more)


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
    return options.spread(command, "layout", Layout)


def with_reading(command: Callable[..., None]) -> Callable[..., None]:
    return options.spread(command, "reading", Reading)


def check_outputs(pairs: str, *tables: Path | None, gallery: Path | None = None) -> None:
    from vqar_reward.data.writing import claim_table

    paths = [Path(path).resolve() for path in (pairs, *tables, gallery) if path]
    if len(set(paths)) < len(paths):
        raise InputError("The input and each output must be different files. Choose another name.")
    source, *outputs = paths
    for path in outputs:
        if source in path.parents and (path.stem == "metadata" or path.suffix.lower() == ".parquet"):
            raise InputError(f"{path} would be read as part of the input folder. Write it outside {pairs}.")
    for path in filter(None, tables):
        claim_table(path, [pairs], lambda row: list(row)[-1] == "score" or list(row)[-2:] == ["score", "error"])
    if gallery:
        from vqar_reward.report.document import is_report

        claim([gallery], [pairs], is_report)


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
    """The faults of a whole file show before any model is loaded."""
    from vqar_reward.jobs.scoring import Job

    source = reading.source(name)
    if next(iter(source), None) is None:
        raise InputError(f"{name} has no rows. It needs an image and a caption in each.")
    # Reading all of a file now finds a broken line or another encoding. A dataset has neither, and holds its photos.
    captioned = (record.caption is not None for record in source)
    if not (any(captioned) if source.is_dataset else sum(captioned)):
        raise InputError(
            f"{name} has no captions. Name their column with --caption-column, or put a .txt by each photo."
        )
    job = Job(source, journal, reading.strict, reading.fetch_urls)
    job.claim_journal()
    return job
