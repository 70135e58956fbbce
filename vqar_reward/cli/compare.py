"""`vqar-reward compare`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vqar_reward.cli import options, rows
from vqar_reward.errors import InputError
from vqar_reward.files import reserve_results


@rows.with_reading
def compare(
    captions: Annotated[list[str], Argument(help=f"Each captioner's captions, the baseline first. {rows.SOURCES}")],
    *,
    output: Annotated[Path, Option(help="The folder for metrics.json and report.html.")],
    ratings: Annotated[Path | None, Option(help="Ratings or choices, to add the human win rate.")] = None,
    instances: options.Instances = None,
    references: options.References = None,
    reading: rows.Reading,
) -> None:
    """Compare two or more captioners on the same photos, with paired intervals."""
    if len(captions) < 2 or len(set(captions)) < len(captions):
        raise InputError("Pass two or more different sets of captions, one for each captioner.")

    from vqar_reward import load_ratings
    from vqar_reward.apps.jobs.comparison import compare
    from vqar_reward.apps.jobs.comparison_report import answer
    from vqar_reward.data.choices import load_choices
    from vqar_reward.data.ratings import task_of
    from vqar_reward.data.sources import Source
    from vqar_reward.evaluation.witnesses import Witnesses
    from vqar_reward.report.document import show

    reserve_results(output, ["report.html"], [*captions, ratings, instances, references], "metrics.json", "captioners")
    rated = None
    if ratings:
        source = Source(ratings, reading.images, encoding=reading.encoding)
        rated = load_choices(source) if task_of(source) == "pairs" else load_ratings(source)
    witnesses = Witnesses.load(instances, references)
    journals = {name: rows.journal_of(output / str(index)) for index, name in enumerate(captions)}
    with rows.scored(journals, reading, outputs=[output / "metrics.json"]) as (jobs, reward):
        results = compare(dict(zip(captions, jobs, strict=True)), reward, output, rated, witnesses)
        print(*answer(results), "Brackets hold 95% intervals.", sep="\n")
        figures = results["captioners"]
        table = {}
        for key in figures[captions[-1]]:  # The first captioner lacks the figures that compare with it.
            table[key] = {name: show(captioner_figures.get(key, "")) for name, captioner_figures in figures.items()}
        options.print_table(table)
        print(f"The report is {output / 'report.html'}")
