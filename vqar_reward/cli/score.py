"""`vqar-reward score`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vqar_reward.cli import rows
from vqar_reward.errors import InputError


@rows.with_reading
def score(
    pairs: Annotated[str | None, Argument(help=rows.SOURCES)] = None,
    *,
    output: Annotated[Path | None, Option(help="A .csv, .tsv, .jsonl or .parquet file.")] = None,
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
    rows.check_outputs(pairs, output, gallery=report)

    import numpy as np

    from vqar_reward.jobs.outputs import write_gallery, write_table

    with rows.scored({pairs: rows.journal_of(output)}, reading) as ((job,), reward):
        logits = job.logits()
        write_table(job, logits, np.ones(len(logits), dtype=bool), output)
        if report:
            write_gallery(job, logits, reward, report)
    print(f"Wrote {len(logits):,} rows to {output}", file=sys.stderr)
