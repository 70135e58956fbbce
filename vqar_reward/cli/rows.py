"""What the commands that read captions share: their options, and running a job."""

import os
import sys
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
    from accelerate import PartialState

    from vqar_reward.data.sources import Source
    from vqar_reward.jobs.scoring import Job, Task
    from vqar_reward.jobs.shards import ShardJob
    from vqar_reward.scorers.base import Scorer

SOURCES = "A table, a JSON file, a folder of photos with captions, WebDataset shards or a Hub dataset."
Pairs = Annotated[str, Argument(help=SOURCES)]
Output = Annotated[Path, Option(help="A .csv, .tsv, .jsonl or .parquet file.")]
Dataset = Annotated[
    str,
    Option(help="A .csv, .tsv, .jsonl or .parquet file; or for shards or a folder of photos, a folder of the same."),
]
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
    form: options.Form = True
    device: options.Device = None
    dtype: options.Dtype = None
    feature_cache: Annotated[Path | None, Option(help="A folder that keeps the backbone's outputs.")] = None

    def load_reward(self, device: Any = None) -> "Scorer":
        from vqar_reward import load_reward

        settings = {"device": self.device or device, "dtype": self.dtype, "feature_cache": self.feature_cache}
        reward = load_reward(self.model, **settings)
        return reward if self.form else reward.without_form()


def with_source(command: Callable[..., None]) -> Callable[..., None]:
    return options.spread(command, "layout", Layout)


def with_reading(command: Callable[..., None]) -> Callable[..., None]:
    return options.spread(command, "reading", Reading)


def is_folder(output: str | None) -> bool:
    return output is not None and (output.endswith(("/", os.sep)) or Path(output).is_dir() or not Path(output).suffix)


def check_outputs(pairs: str, *outputs: str | Path | None, gallery: Path | None = None, column: str = "score") -> None:
    """An output is a table, or for a folder of photos a new folder."""
    from vqar_reward.data.sources import Source
    from vqar_reward.data.writing import claim_table
    from vqar_reward.jobs.outputs import claim_folder

    paths = [Path(path).resolve() for path in (pairs, *outputs, gallery) if path]
    if len(set(paths)) < len(paths):
        raise InputError("The input and each output must be different files. Choose another name.")
    for path in paths[1:]:
        if paths[0] in path.parents and (path.stem == "metadata" or path.suffix.lower() == ".parquet"):
            raise InputError(f"{path} would be read as part of the input folder. Write it outside {pairs}.")
    for output in filter(None, outputs):
        if isinstance(output, str) and is_folder(output) and Source(pairs).is_photo_folder:
            claim_folder(Path(output), [Path(pairs)], resumes=False)
        else:
            claim_table(Path(output), [pairs], lambda row: column in [name for name in row if name != "error"][-1:])
    if gallery:
        from vqar_reward.report.document import is_report

        claim([gallery], [pairs], is_report)


def start(reading: Reading) -> tuple["Scorer", "PartialState"]:
    """The reward, on this process's device."""
    import torch
    from accelerate import PartialState

    processes = PartialState(cpu=reading.device == "cpu" or not torch.accelerator.is_available())
    return reading.load_reward(processes.device), processes


@contextmanager
def scored(
    journals: Mapping[str, Path], reading: Reading, task: Callable[["Scorer"], "Task"] | None = None
) -> Iterator[tuple[Sequence["Job"], "Scorer"]]:
    """Score each source into its journal, which is kept until the block has written the outputs.

    Every process scores, and only the main one enters the block.
    """
    from vqar_reward.jobs.scoring import Task

    jobs = [_checked_job(source, journal, reading) for source, journal in journals.items()]
    reward, processes = start(reading)
    for job in jobs:
        job.run((task or Task.scoring)(reward), processes)
    if not processes.is_main_process:
        raise SystemExit(0)
    yield jobs, reward
    for job in jobs:
        job.forget()


def shard_job(pairs: str, output: str, suffix: str, reading: Reading, *table_flags: object) -> "ShardJob | None":
    """For shards that go to a folder. `table_flags` are those that only a table can serve."""
    from vqar_reward.jobs.scoring import Job
    from vqar_reward.jobs.shards import ShardJob

    if not (is_folder(output) and (source := reading.source(pairs)).shards):
        return None
    if any(table_flags):
        raise InputError("--rejected and --report need one table as --output, and not a folder of shards.")
    return ShardJob(Job(source, Path(output), reading.strict), Path(output), suffix)


def say_written(counts: Mapping[str, int], output: str, processes: "PartialState") -> None:
    if processes.is_main_process:
        failed = f" {counts['failed']:,} failed." if counts["failed"] else ""
        print(f"Wrote {counts['written']:,} of {counts['rows']:,} samples to {output}{failed}", file=sys.stderr)


def write_gallery(job: "Job", logits: Any, reward: "Scorer", path: Path | None, kept: Any = None) -> None:
    if path:
        from vqar_reward.jobs import gallery  # Only a report needs matplotlib.

        gallery.write_gallery(job, logits, reward, path, kept)


def journal_of(output: str | Path) -> Path:
    path = Path(output).resolve()
    return path.with_name(f"{path.name}.partial")


def _checked_job(name: str, journal: Path, reading: Reading) -> "Job":
    """The faults of a whole file show before any model is loaded."""
    from vqar_reward.jobs.scoring import Job

    source = reading.source(name)
    if next(iter(source), None) is None:
        raise InputError(f"{name} has no rows. It needs an image and a caption in each.")
    # Reading all of a file now finds a broken line or another encoding. A dataset has neither, and holds its photos.
    captioned = (record.caption is not None for record in source)
    if not (any(captioned) if source.is_dataset or source.shards else sum(captioned)):
        raise InputError(
            f"{name} has no captions. Name their column with --caption-column, or put a .txt by each photo."
        )
    job = Job(source, journal, reading.strict, reading.fetch_urls)
    job.claim_journal()
    return job
