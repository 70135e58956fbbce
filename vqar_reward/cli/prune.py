"""`vqar-reward prune`"""

from typing import Annotated

from typer import Option

from vqar_reward.cli import rows


@rows.with_reading
def prune(
    pairs: rows.Pairs,
    *,
    output: rows.Dataset,
    threshold: Annotated[float, Option(min=0, max=1, help="Drop the claims that score below this.")] = 0.5,
    reading: rows.Reading,
) -> None:
    """Drop each caption's unsupported claims, and leave the rest word for word. It uses the strict reward."""
    from vqar_reward.jobs.tasks import Task

    reading.model = reading.model or "strict"
    job = rows.dataset_job(pairs, output, reading, copies=True, column="pruned")
    reward, processes = rows.start(reading)
    rows.say(job.prune(Task.pruning(reward, threshold), processes), processes)
