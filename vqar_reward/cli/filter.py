"""`vqar-reward filter`"""

import sys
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

    from vqar_reward.apps.jobs.pair_tasks import Task
    from vqar_reward.apps.jobs.selection import Rule
    from vqar_reward.registry import screened

    job = rows.dataset_job(pairs, output, reading, copies=True, rejected=rejected, gallery=report)
    reward, processes = rows.start(reading)
    if threshold is None and top_share is None:
        threshold = _stored_threshold(reward, operating_point or "f1")
    screened_reward = None if screen is None else screened(reward, screen, reading.form)
    task = Task.scoring(reward, through=screened_reward)
    job.filter(task, Rule(threshold, top_share or 0), processes)


def _stored_threshold(reward: "Scorer", point: str) -> float:
    if point not in reward.calibration.thresholds:
        raise InputError(f"No threshold is stored for {reward.name}. Pass --threshold or --top-share.")
    threshold = reward.calibration.thresholds[point]
    print(
        f"The {point} threshold of {reward.name} is {threshold:.3f}. It suits the raters and captions that it was "
        "calibrated on; `vqar-reward calibrate` refits it to yours.",
        file=sys.stderr,
    )
    return threshold
