"""`vqar-reward rerank`"""

import sys

from vqar_reward.cli import rows


@rows.with_reading
def rerank(pairs: rows.Pairs, *, output: rows.Output, report: rows.Gallery = None, reading: rows.Reading) -> None:
    """Keep each photo's best row."""
    rows.check_outputs(pairs, output, gallery=report)

    from vqar_reward.jobs.outputs import write_table
    from vqar_reward.jobs.selection import best_of_each_photo

    with rows.scored({pairs: rows.journal_of(output)}, reading) as ((job,), reward):
        logits = job.logits()
        kept = best_of_each_photo(logits, job.source)
        write_table(job.source, job.__iter__, output, kept=kept)
        rows.write_gallery(job, logits, reward, report, kept)
    print(f"Wrote the best {kept.sum():,} of {len(kept):,} rows to {output}", file=sys.stderr)
