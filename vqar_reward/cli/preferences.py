"""`vqar-reward preferences`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import rows
from vqar_reward.errors import InputError


@rows.with_reading
def preferences(
    pairs: rows.Pairs,
    *,
    output: Annotated[Path, Option(help="A .parquet file, which holds the photos too.")],
    prompt: Annotated[str | None, Option(help="The user's message. Default: a request for one short sentence.")] = None,
    margin: Annotated[float, Option(min=0, help="Leave out a pair whose grades differ by less than this.")] = 1.0,
    reading: rows.Reading,
) -> None:
    """Write each photo's best and worst caption as a pair for TRL's DPOTrainer."""
    if output.suffix.lower() != ".parquet":
        raise InputError("Preference pairs hold their photos, which only Parquet can. Name an --output in .parquet.")

    from vqar_reward.apps.jobs.preferences import write_preferences
    from vqar_reward.captioning.prompts import CHAT_PROMPT
    from vqar_reward.data.writing import reserve_table

    reserve_table(output, [pairs])
    journals = {pairs: rows.journal_of(output)}
    with rows.scored(journals, reading, grading=True, outputs=[output]) as (jobs, _):
        (job,) = jobs
        written, photos = write_preferences(job, prompt or CHAT_PROMPT, margin, output)
        print(f"Wrote a pair for {written:,} of {photos:,} photos to {output}", file=sys.stderr)
        advice = "Train with DPOConfig(max_length=None): its default cuts into the tokens of a tiled photo."
        print(advice, file=sys.stderr)
