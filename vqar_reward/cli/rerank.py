"""`vqar-reward rerank`"""

from vqar_reward.cli import rows


@rows.with_reading
def rerank(pairs: rows.Pairs, *, output: rows.Output, report: rows.Gallery = None, reading: rows.Reading) -> None:
    """Keep each photo's row with the highest grade."""
    from vqar_reward.apps.jobs.pair_tasks import Task

    job = rows.table_job(pairs, str(output), reading, gallery=report)
    reward, processes = rows.start(reading)
    job.rerank(Task.grading(reward), processes)
