"""`vqar-reward rerank`"""

from vqar_reward.cli import rows


@rows.with_reading
def rerank(pairs: rows.Pairs, *, output: rows.Output, report: rows.Gallery = None, reading: rows.Reading) -> None:
    """Keep each photo's best row."""
    from vqar_reward.jobs.tasks import Task

    job = rows.table_job(pairs, str(output), reading, gallery=report)
    reward, processes = rows.start(reading)
    rows.say(job.rerank(Task.scoring(reward), processes), processes)
