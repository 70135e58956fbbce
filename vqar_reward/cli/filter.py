"""`vqar-reward filter`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from vqar_reward.cli import rows
from vqar_reward.errors import InputError

if TYPE_CHECKING:
    from vqar_reward import Scorer


@rows.with_reading
def filter(
    pairs: rows.Pairs,
    *,
    output: rows.Dataset,
    threshold: Annotated[float | None, Option(min=0, max=1, help="Keep scores of this or more.")] = None,
    operating_point: Annotated[
        Literal["f0.5", "f1", "f2"] | None,
        Option(help="Use the reward's stored threshold: f0.5 favours precision, f2 recall. Default: f1."),
    ] = None,
    top_share: Annotated[float | None, Option(min=0, max=1, help="Keep this share of the rows, such as 0.2.")] = None,
    screen: Annotated[
        float | None, Option(min=0, max=1, help="First reject what the fast reward scores below this, such as 0.05.")
    ] = None,
    rejected: Annotated[str | None, Option(help="Write the other rows, and those that failed, here.")] = None,
    report: rows.Gallery = None,
    reading: rows.Reading,
) -> None:
    """Keep the rows whose captions pass."""
    if sum(rule is not None for rule in (threshold, operating_point, top_share)) > 1:
        raise InputError("Pass only one of --threshold, --operating-point and --top-share.")

    from vqar_reward.jobs import selection
    from vqar_reward.jobs.outputs import write_folder, write_table
    from vqar_reward.jobs.scoring import Task
    from vqar_reward.scorers.loading import screened
    from vqar_reward.stats import thresholds

    def task(reward: "Scorer") -> Task:
        return Task.scoring(reward if screen is None else screened(reward, screen, reading.form))

    def cut_for(reward: "Scorer") -> float | None:
        return _stored_threshold(reward, operating_point or "f1") if threshold is top_share is None else threshold

    if shards := rows.shard_job(pairs, output, ".tar", reading, rejected, report):
        reward, processes = rows.start(reading)
        counts = shards.filter(task(reward), processes, cut_for(reward), top_share or 0)
        return rows.say_written(counts, output, processes)

    rows.check_outputs(pairs, output, rejected, gallery=report)
    with rows.scored({pairs: rows.journal_of(output)}, reading, task) as ((job,), reward):
        logits, cut = job.logits(), cut_for(reward)
        kept = thresholds.top_share(logits, top_share or 0) if cut is None else selection.at_least(logits, cut)
        for name, mask in ((output, kept), (rejected, ~kept)):
            if rows.is_folder(name):
                captions = ((row, row.record.caption if keep else None) for row, keep in zip(job, mask, strict=True))
                write_folder(job.source, captions, Path(name or ""))
            elif name:
                write_table(job.source, job.__iter__, Path(name), kept=mask)
        rows.write_gallery(job, logits, reward, report, kept)
    print(f"Wrote {kept.sum():,} of {len(kept):,} rows to {output}", file=sys.stderr)


def _stored_threshold(reward: "Scorer", point: str) -> float:
    cut = reward.calibration.thresholds[point]
    print(
        f"The {point} threshold of {reward.name} is {cut:.3f}. It suits the raters and captions that it was "
        "calibrated on; `vqar-reward calibrate` refits it to yours.",
        file=sys.stderr,
    )
    return cut
