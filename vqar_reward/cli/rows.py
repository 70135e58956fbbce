"""What the commands that read captions share: their options, and running a job."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from vqar_reward.cli import options
from vqar_reward.errors import InputError
from vqar_reward.files import reserve, reserve_output

if TYPE_CHECKING:
    from accelerate import PartialState

    from vqar_reward.apps.jobs.scoring import Job
    from vqar_reward.apps.jobs.shard_job import ShardJob
    from vqar_reward.apps.jobs.table_job import TableJob
    from vqar_reward.data.sources import Source
    from vqar_reward.scorers.scorer import Scorer

logger = logging.getLogger(__name__)

# A process with nothing left to do waits for the others. By default, NCCL would end the job after ten minutes of that.
LONGEST_WAIT = timedelta(days=20)
SOURCES = "A table, a JSON file, a folder of photos with captions, WebDataset shards or a Hub dataset."
Pairs = Annotated[str, Argument(help=SOURCES)]
Output = Annotated[Path, Option(help="A .csv, .tsv, .jsonl or .parquet file.")]
Dataset = Annotated[
    str,
    Option(help="A .csv, .tsv, .jsonl or .parquet file; or for shards or a folder of photos, a folder of the same."),
]
Gallery = Annotated[Path | None, Option(help="Also write an HTML gallery of the highest and lowest scores here.")]


@dataclass
class Layout(options.Columns):
    split: Annotated[str | None, Option(help="Default: train for Flickr8k or the Hub, and otherwise all.")] = None
    dataset_config: Annotated[str | None, Option(help="Of a Hub dataset.")] = None
    one_caption_per_file: Annotated[
        bool, Option("--one-caption-per-file", help="A .txt beside a photo is one caption, and not one on each line.")
    ] = False
    one_caption_per_line: Annotated[
        bool, Option("--one-caption-per-line", help="Each line of a table's cell is a caption of its own.")
    ] = False
    trigger_word: Annotated[str | None, Option(help="A LoRA's. It is not judged, and it stays in the output.")] = None

    def source(self, name: str | Path, **more: Any) -> "Source":
        if self.one_caption_per_file and self.one_caption_per_line:
            raise InputError("--one-caption-per-file and --one-caption-per-line contradict each other. Pass one.")
        more |= {"one_caption_per_file": self.one_caption_per_file, "one_caption_per_line": self.one_caption_per_line}
        return super().source(
            name, split=self.split, config=self.dataset_config, trigger_word=self.trigger_word, **more
        )


@dataclass
class Reading(Layout):
    stop_on_error: Annotated[bool, Option("--stop-on-error", help="Stop at the first bad row.")] = False
    max_failed: options.MaxFailed = 0.0
    strict: Annotated[bool, Option("--strict", hidden=True)] = False
    fetch_urls: Annotated[bool, Option("--fetch-urls", help="Download photos that are given as URLs.")] = False
    model: options.Model = None
    by_claims: options.ByClaims = False
    form: options.Form = True
    device: options.Device = None
    dtype: options.Dtype = None
    feature_cache: Annotated[Path | None, Option(help="A folder that keeps the backbone's outputs.")] = None

    def __post_init__(self) -> None:
        if self.strict:
            logger.warning("--strict is the old name of --stop-on-error. For the strict reward, pass --model strict.")
            self.stop_on_error = True

    def source(self, name: str | Path, **more: Any) -> "Source":
        return super().source(name, fetch_urls=self.fetch_urls, **more)

    def load_reward(self, device: Any = None) -> "Scorer":
        from vqar_reward import load_reward
        from vqar_reward.scorers.claim_verifier import as_verifier

        settings: dict[str, Any] = {
            "device": self.device or device,
            "dtype": self.dtype,
            "feature_cache": self.feature_cache,
        }
        reward = load_reward(self.model or ("strict" if self.by_claims else None), **settings)
        reward = as_verifier(reward).by_claims() if self.by_claims else reward
        return reward if self.form else reward.without_form()


def with_source(command: Callable[..., None]) -> Callable[..., None]:
    return options.expand_group(command, "layout", Layout)


def with_reading(command: Callable[..., None]) -> Callable[..., None]:
    return options.expand_group(command, "reading", Reading)


def start(reading: Reading) -> tuple["Scorer", "PartialState"]:
    """The reward, on this process's device."""
    import torch
    from accelerate import PartialState

    is_on_cpu = reading.device == "cpu" or not torch.accelerator.is_available()
    processes = PartialState(cpu=is_on_cpu, timeout=LONGEST_WAIT)
    return reading.load_reward(processes.device), processes


@contextmanager
def scored(
    journals: Mapping[str, Path], reading: Reading, grading: bool = False, outputs: Sequence[Path] = ()
) -> Iterator[tuple[Sequence["Job"], "Scorer"]]:
    """Score each source into its journal, which is kept until the block has written the `outputs`.

    Every process scores, and only the main one enters the block. If too many rows failed, it raises after the block.
    """
    from vqar_reward.apps.jobs.pair_tasks import Task
    from vqar_reward.apps.jobs.scoring import finished

    sources = _sources(journals, reading)
    jobs = [_checked_job(source, journal, reading) for source, journal in zip(sources, journals.values(), strict=True)]
    reward, processes = start(reading)
    task = Task.grading(reward) if grading else Task.scoring(reward)
    with finished(jobs, task, processes, outputs):
        yield jobs, reward


def dataset_job(
    pairs: str,
    output: str,
    reading: Reading,
    *,
    copies: bool,
    rejected: str | None = None,
    gallery: Path | None = None,
) -> "ShardJob | TableJob":
    """Shards that go to a folder have a job of their own. One that `copies` can write its input's layout again."""
    from vqar_reward.apps.jobs.shard_job import ShardJob

    if not (_is_folder(output) and reading.source(pairs).shards):
        return table_job(pairs, output, reading, copies=copies, rejected=rejected, gallery=gallery)
    if rejected or gallery:
        raise InputError("--rejected and --report need one table as --output, and not a folder of shards.")
    (source,) = _sources([pairs], reading)
    suffix = ".tar" if copies else ".parquet"
    return ShardJob(source, Path(output), suffix, reading.stop_on_error, reading.max_failed)


def table_job(
    pairs: str,
    output: str,
    reading: Reading,
    *,
    copies: bool = False,
    rejected: str | None = None,
    gallery: Path | None = None,
) -> "TableJob":
    """Its outputs are reserved, and its input is checked."""
    from vqar_reward.apps.jobs.outputs import reserve_folder
    from vqar_reward.apps.jobs.table_job import Output, TableJob
    from vqar_reward.data.writing import reserve_table

    def reserved(name: str) -> Output:
        if copies and _is_folder(name) and reading.source(pairs).is_photo_folder:
            reserve_folder(Path(name), [Path(pairs)], resumes=False)
            return Output(Path(name), is_folder=True)
        reserve_table(Path(name), [pairs])
        return Output(Path(name))

    _check_apart(pairs, [name for name in (output, rejected, gallery) if name])
    main_output = reserved(output)
    rejected_output = reserved(rejected) if rejected else None
    if gallery:
        reserve_output(gallery, [pairs])
    (source,) = _sources([pairs], reading)
    job = _checked_job(source, journal_of(output), reading)
    return TableJob(job, main_output, rejected_output, gallery)


def journal_of(output: str | Path) -> Path:
    path = Path(output).resolve()
    return path.with_name(f"{path.name}.partial")


def _is_folder(output: str) -> bool:
    return output.endswith(("/", os.sep)) or Path(output).is_dir() or not Path(output).suffix


def _check_apart(pairs: str, outputs: Sequence[str | Path]) -> None:
    """`outputs` are in the order in which they are written."""
    source = Path(pairs).resolve()
    paths = [Path(name).resolve() for name in outputs]
    if source in paths or len(set(paths)) < len(paths):
        raise InputError("The input and each output must be different files. Choose another name.")
    for index, path in enumerate(paths):
        if source in path.parents and (path.stem == "metadata" or path.suffix.lower() == ".parquet"):
            raise InputError(f"{path} would be read as part of the input folder. Write it outside {pairs}.")
        if enclosing := set(paths[index:]).intersection(path.parents):
            raise InputError(f"{path} lies inside another output, {enclosing.pop()}. Write it outside.")


def _sources(names: Iterable[str], reading: Reading) -> list["Source"]:
    """A flag that chooses rows must apply to one of them, or the job would run on rows that were not asked for."""
    from vqar_reward.apps.jobs.trigger_words import notify_of_trigger_word

    sources = [reading.source(name) for name in names]
    unused = set.intersection(*(set(source.unused_flags()) for source in sources))
    if "--where" in unused:
        raise InputError("--where does not apply to shards. Score them into a table, and choose its rows.")
    if "--split" in unused:
        raise InputError(
            f"{sources[0]} has no split '{reading.split}': no `split` column, and no table in a folder of that name. "
            f"Leave out --split, or name the column as in --where COLUMN={reading.split}."
        )
    for source in sources:
        notify_of_trigger_word(source)
    return sources


def _checked_job(source: "Source", journal: Path, reading: Reading) -> "Job":
    """The faults of a whole file show before any model is loaded."""
    from vqar_reward.apps.jobs.journal import Journal
    from vqar_reward.apps.jobs.scoring import Job
    from vqar_reward.data.cells import paths_in

    first = next(iter(source), None)
    if first is None:
        raise InputError(f"{source} has no rows. It needs an image and a caption in each.")
    captioned = (record.caption is not None for record in source)
    # Reading all of a file now finds a broken line or another encoding. A dataset has neither, and holds its photos.
    may_stop_early = source.is_dataset or source.shards
    has_captions = any(captioned) if may_stop_early else sum(captioned) > 0
    if not has_captions:
        if source.is_photo_folder:
            raise InputError(f"{source} has no captions. Put a .txt by each photo.")
        fix = f"Name one of {paths_in(first.cells)} with --caption-column."
        raise InputError(f"{source} has no captions. {first.fault if source.shards else fix}")
    reserve([journal], [source], Journal.holds_chunks)
    return Job(source, Journal(journal), reading.stop_on_error, reading.max_failed)
