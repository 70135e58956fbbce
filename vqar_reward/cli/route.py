"""`vqar-reward route` and `vqar-reward check-gate`"""

from typing import Annotated

from typer import Exit, Option

from vqar_reward.cli import options, rows

_BROKEN_PROMISE = 4  # the exit status. 1 to 3 are for bad input, a wrong command line and failed rows.


@rows.with_reading
def route(
    pairs: rows.Pairs,
    *,
    output: rows.Output,
    reject_below: Annotated[
        float | None,
        Option(min=0, max=1, help="Of the rows that are not published, reject these scores. Default: 0.2."),
    ] = None,
    spot_check_share: Annotated[
        float | None, Option(min=0, max=1, help="Send this share of the passing rows to review too. Default: 0.05.")
    ] = None,
    reading: rows.Reading,
) -> None:
    """Mark each row publish, review or reject, by the gate that `calibrate --max-bad-share` stored."""
    from vqar_reward.apps.jobs.pair_tasks import Task
    from vqar_reward.apps.jobs.routing import Router
    from vqar_reward.scorers.gate import REJECT_BELOW, SPOT_CHECK_SHARE

    job = rows.table_job(pairs, str(output), reading)
    reward, processes = rows.start(reading)
    router = Router(
        reward.gate(),
        REJECT_BELOW if reject_below is None else reject_below,
        SPOT_CHECK_SHARE if spot_check_share is None else spot_check_share,
    )
    job.route(Task.scoring(reward), router, processes)


@options.with_grades
def check_gate(
    *,
    ratings: options.Ratings,
    model: Annotated[str, Option(help="The reward that routed the rows: a folder, a Hub id or a URL.")],
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    grades: options.Grades,
) -> None:
    """Tell from the votes on spot checks whether a gate's promise holds. If it is broken, the status is 4."""
    from vqar_reward.data.ratings import load_split
    from vqar_reward.evaluation.gate_check import check_gate

    rated = load_split(grades.source(ratings), "test")
    reward = options.load_reward(model, device, dtype, feature_cache)
    found = check_gate(reward, rated)
    gate = reward.gate()
    limit = f"{100 * gate.max_bad_share:g}%"
    print(
        f"Raters found {found.bad:,} of {found.captions:,} passing captions bad. The true share is at least "
        f"{found.low:.1%} and at most {found.high:.1%}, each with {100 * gate.confidence:g}% confidence."
    )
    if found.holds is None:
        print(f"That neither confirms nor refutes the promise of at most {limit}. More spot checks narrow the range.")
    elif found.holds:
        print(f"The promise of at most {limit} holds.")
    else:
        print(f"The promise of at most {limit} is broken. Rate a new random sample, and set the gate again.")
        raise Exit(_BROKEN_PROMISE)
