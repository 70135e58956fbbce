"""`vqar-reward prune`"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from typer import Option

from vqar_reward.cli import options, rows


@dataclass
class Verifying(rows.Reading):
    model: Annotated[str | None, Option(help="A reward's name, folder, Hub id or URL.")] = "strict"
    by_claims: Annotated[bool, Option("--by-claims", hidden=True)] = False  # It changes no verdict.


@partial(options.expand_group, name="reading", group=Verifying)
def prune(
    pairs: rows.Pairs,
    *,
    output: rows.Dataset,
    threshold: Annotated[float, Option(min=0, max=1, help="Drop the claims that score below this.")] = 0.5,
    reading: Verifying,
) -> None:
    """Drop each caption's unsupported claims, and leave the rest word for word."""
    from vqar_reward.apps.jobs.pair_tasks import Task

    job = rows.dataset_job(pairs, output, reading, copies=True)
    reward, processes = rows.start(reading)
    job.prune(Task.pruning(reward, threshold), processes)
