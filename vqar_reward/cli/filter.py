"""`vqar-reward filter`"""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from vqar_reward.cli import rows
from vqar_reward.errors import InputError


@rows.with_reading
def filter(
    pairs: rows.Pairs,
    *,
    output: rows.Output,
    threshold: Annotated[float | None, Option(min=0, max=1, help="Keep scores of this or more.")] = None,
    operating_point: Annotated[
        Literal["f0.5", "f1", "f2"] | None,
        Option(help="Use the reward's stored threshold: f0.5 favours precision, f2 recall. Default: f1."),
    ] = None,
    top_share: Annotated[float | None, Option(min=0, max=1, help="Keep this share of the rows, such as 0.2.")] = None,
    rejected: Annotated[Path | None, Option(help="Write the other rows, and those that failed, here.")] = None,
    report: rows.Gallery = None,
    reading: rows.Reading,
) -> None:
    """Keep the rows whose captions pass."""
    if sum(rule is not None for rule in (threshold, operating_point, top_share)) > 1:
        raise InputError("Pass only one of --threshold, --operating-point and --top-share.")
    rows.check_outputs(pairs, output, rejected, gallery=report)

    from vqar_reward.jobs import selection
    from vqar_reward.jobs.outputs import write_gallery, write_table
    from vqar_reward.stats import thresholds

    with rows.scored({pairs: rows.journal_of(output)}, reading) as ((job,), reward):
        logits = job.logits()
        if top_share is not None:
            kept = thresholds.top_share(logits, top_share)
        elif threshold is not None:
            kept = selection.at_least(logits, threshold)
        else:
            point = operating_point or "f1"
            cut = reward.calibration.thresholds[point]
            kept = selection.at_least(logits, cut)
            print(
                f"The {point} threshold of {reward.name} is {cut:.3f}. It suits the raters "
                "and captions that it was calibrated on; `vqar-reward calibrate` refits it to yours.",
                file=sys.stderr,
            )
        write_table(job, logits, kept, output)
        if rejected:
            write_table(job, logits, ~kept, rejected)
        if report:
            write_gallery(job, logits, reward, report)
    print(f"Wrote {kept.sum():,} of {len(kept):,} rows to {output}", file=sys.stderr)
