"""`vqar-reward score`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vqar_reward.cli import rows
from vqar_reward.errors import InputError


@rows.with_reading
def score(
    pairs: Annotated[str | None, Argument(help=rows.SOURCES)] = None,
    *,
    output: Annotated[str | None, Option(help="A .csv, .tsv, .jsonl or .parquet file, or for shards a folder.")] = None,
    image: Annotated[Path | None, Option(help="One photo, in place of PAIRS. Its score is printed.")] = None,
    caption: Annotated[list[str] | None, Option(help="A caption for --image. Repeatable.")] = None,
    report: rows.Gallery = None,
    reading: rows.Reading,
) -> None:
    """Add to each row the probability that a person accepts its caption."""
    if image and caption and not (pairs or output or report):
        print(*(f"{value:.6f}" for value in reading.load_reward().score(image, caption)), sep="\n")
        return
    if not (pairs and output) or image or caption:
        raise InputError("Pass either PAIRS and --output, or --image and --caption.")

    from vqar_reward.apps.jobs.pair_tasks import Task

    job = rows.dataset_job(pairs, output, reading, copies=False, gallery=report)
    reward, processes = rows.start(reading)
    job.score(Task.scoring(reward), processes)
