"""`vqar-reward compare`"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vqar_reward.cli import options, rows
from vqar_reward.errors import InputError
from vqar_reward.files import reserve, reserve_results

if TYPE_CHECKING:
    from vqar_reward.apps.jobs.comparison_captions import Captioning
    from vqar_reward.apps.jobs.scoring import Job
    from vqar_reward.scorers.scorer import Scorer

_COMPARED = (
    "The baseline comes first. With --photos, each is a captioner: a Hub id, a run's folder, its best/ or a "
    f"checkpoint. Without it, each is a captioner's captions. {rows.SOURCES}"
)
_PHOTOS = "The photos for the captioners to describe: a folder, a table, shards or a Hub dataset."
_PROMPT = "For every captioner: a prefix for BLIP, or a chat model's message. Default: the tuned one's."
_LIMIT = "The most tokens in a caption. Default: the tuned captioner's limit, or 96."


@rows.with_reading
def compare(
    captioners: Annotated[list[str], Argument(help=_COMPARED)],
    *,
    output: Annotated[Path, Option(help="The folder for metrics.json, report.html and any new captions.")],
    photos: Annotated[str | None, Option(help=_PHOTOS)] = None,
    max_photos: Annotated[int | None, Option(min=1, help="Caption this many of --photos. Default: all.")] = None,
    prompt: Annotated[str | None, Option(help=_PROMPT)] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help=_LIMIT)] = None,
    ratings: Annotated[Path | None, Option(help="People's ratings or choices, to add their verdict.")] = None,
    instances: options.Instances = None,
    references: options.References = None,
    reading: rows.Reading,
) -> None:
    """Compare two or more captioners on the same photos, with paired intervals."""
    if len(captioners) < 2 or len(set(captioners)) < len(captioners):
        raise InputError("Pass two or more different captioners with --photos, or a set of captions by each.")
    if photos is None and (max_photos or prompt is not None or max_new_tokens):
        raise InputError("--max-photos, --prompt and --max-new-tokens are for captioning. Add --photos.")

    from vqar_reward import load_ratings
    from vqar_reward.apps.jobs.comparison import compare
    from vqar_reward.apps.jobs.comparison_captions import Captioning, is_captioner_folder
    from vqar_reward.apps.jobs.comparison_report import Rerun, answer, next_steps
    from vqar_reward.data.choices import load_choices
    from vqar_reward.data.ratings import task_of
    from vqar_reward.data.sources import Source
    from vqar_reward.evaluation.annotations import Annotations
    from vqar_reward.report.document import show

    if photos is None and (folders := list(filter(is_captioner_folder, captioners))):
        raise InputError(f"{folders[0]} is a captioner. Add --photos with the photos for it to describe.")
    inputs = [*captioners, photos, ratings, instances, references]
    reserve_results(output, ["report.html"], inputs, "metrics.json", "captioners")
    rated = None
    if ratings:
        source = Source(ratings, reading.images, encoding=reading.encoding)
        rated = load_choices(source) if task_of(source) == "pairs" else load_ratings(source)
    annotations = Annotations.load(instances, references)

    journals = {name: rows.journal_of(output / str(index)) for index, name in enumerate(captioners)}
    captioning = None
    if photos is None:
        scoring = rows.scored(journals, reading, outputs=[output / "metrics.json"])
        caption_words = [*captioners, *_layout_flags(reading)]
    else:
        captioning = Captioning(captioners, reading.source(photos), output, max_photos, reading.max_failed)
        annotations.check([photo.name for photo in captioning.photos])
        scoring = _captioned_and_scored(captioning, journals, reading, prompt, max_new_tokens)
        caption_words = list(map(str, captioning.files.values()))
    rerun = Rerun(shlex.join(caption_words), output, reading.model)

    with scoring as (jobs, reward):
        jobs_by_name = dict(zip(captioners, jobs, strict=True))
        results = compare(jobs_by_name, reward, output, rerun, rated, annotations, captioning)
        print(*answer(results), "Brackets hold 95% intervals.", sep="\n")
        figures = results["captioners"]
        table = {}
        for key in figures[captioners[-1]]:  # The first captioner lacks the figures that compare with it.
            table[key] = {name: show(captioner_figures.get(key, "")) for name, captioner_figures in figures.items()}
        options.print_table(table)
        print(f"The report is {output / 'report.html'}")
        for advice, commands in next_steps(results, rerun):
            print(f"\n{advice}", *commands, sep="\n  ")


@contextmanager
def _captioned_and_scored(
    captioning: "Captioning",
    journals: dict[str, Path],
    reading: rows.Reading,
    prompt: str | None,
    max_new_tokens: int | None,
) -> Iterator[tuple[Sequence["Job"], "Scorer"]]:
    """As `rows.scored`, for captions that have yet to be written."""
    from vqar_reward.apps.jobs.journal import Journal
    from vqar_reward.apps.jobs.pair_tasks import Task
    from vqar_reward.apps.jobs.scoring import Job, finished
    from vqar_reward.data.sources import Source

    reserve(journals.values(), (), Journal.holds_chunks)
    reward, processes = rows.start(reading)  # A wrong --model should show before the captioning.
    if processes.is_main_process:
        dtype = options.captioner_dtype(reading.dtype)
        captioning.write(prompt=prompt, max_new_tokens=max_new_tokens, device=reading.device, dtype=dtype)
    processes.wait_for_everyone()
    jobs = []
    for name, journal in journals.items():
        source = Source(captioning.files[name], one_caption_per_file=True)
        jobs.append(Job(source, Journal(journal), reading.stop_on_error, reading.max_failed))
    with finished(jobs, Task.scoring(reward), processes):
        yield jobs, reward


def _layout_flags(layout: rows.Layout) -> Iterator[str]:
    """The words with which another command reads the same files in the same way."""
    for option in fields(rows.Layout):
        value = getattr(layout, option.name)
        flag = option.name.replace("_", "-")
        if value == option.default:
            continue
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            for item in value if isinstance(value, list) else [value]:
                yield from (f"--{flag}", str(item))
