"""`vqar-reward aggregate`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import options


@options.with_grades
def aggregate(
    *,
    ratings: options.Ratings,
    output: Annotated[Path, Option(help="The folder for each split's table, metrics.json and report.html.")],
    retest: Annotated[Path | None, Option(help="A second round of ratings of some of the same pairs.")] = None,
    drop_rater: Annotated[list[str] | None, Option(help="Leave out this rater's votes. Repeatable.")] = None,
    grades: options.Grades,
) -> None:
    """Pool votes, marks or choices, split them by photo, and report how far the raters agree."""
    from vqar_reward import aggregate
    from vqar_reward.apps.rating.ratings_report import answer
    from vqar_reward.report.document import show

    results = aggregate(grades.source(ratings), output, retest=retest, drop_raters=drop_rater or ())
    print(*answer(results), sep="\n")
    options.print_table(results["splits"])
    print(f"Krippendorff's alpha: {show(results['alpha'])}")
    if outliers := [name for name, row in results["raters"].items() if row["disagrees"]]:
        print(f"Raters who disagree with the others: {', '.join(outliers)}")
    print(f"The report is {output / 'report.html'}")
