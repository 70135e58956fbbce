"""`vqar-reward benchmark`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from vqar_reward.cli import options
from vqar_reward.errors import InputError

_MODELS = "fast, unpadded, strict, cosine, a folder, a Hub id or a URL. Repeatable. Default: fast and strict."
_SETS = "Only this set, such as flickr8k-crowd, pascal50s or sugarcrepe. Repeatable. Default: all that are there."
_DATA = "The folder that holds the public sets, such as flickr8k/ and pascal50s/."
_RATINGS = "Your own ratings or choices, as a further set: the votes of `rate`, or a table. Repeatable."


@options.with_grades
def benchmark(
    data: Annotated[Path | None, Argument(help=_DATA)] = None,
    *,
    ratings: Annotated[list[Path] | None, Option(help=_RATINGS)] = None,
    model: Annotated[list[str] | None, Option(help=_MODELS)] = None,
    output: Annotated[Path | None, Option(help="A folder for metrics.json and report.html.")] = None,
    sets: Annotated[list[str] | None, Option("--set", help=_SETS)] = None,
    photos: Annotated[int | None, Option(min=1, help="The most photos of each set. Default: all.")] = None,
    form: options.Form = True,
    by_claims: Annotated[bool, Option("--by-claims", help="Add the grade of each model that checks claims.")] = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    grades: options.Grades,
) -> None:
    """Compare scorers and cosine on public sets or your own ratings, with paired intervals and the cost of each."""
    from vqar_reward.apps.benchmarking import compare_scorers
    from vqar_reward.evaluation.baseline import cosine_for
    from vqar_reward.scorers.claim_verifier import as_verifier

    sources = [grades.source(file) for file in ratings or ()]
    compare_scorers.check_inputs(data, sources, sets or (), output)
    names = dict.fromkeys(model or ["fast", "strict"])
    scorers = {name: options.load_reward(name, device, dtype, feature_cache) for name in names}
    if by_claims:
        verifiers = {name: scorer for name, scorer in scorers.items() if scorer.checks_truth}
        if not verifiers:
            raise InputError("--by-claims needs a model that checks claims. Add --model strict.")
        for name, verifier in verifiers.items():
            by_grade = as_verifier(verifier).by_claims()
            scorers[f"the {by_grade.kind} of {name}"] = by_grade
    first = next(iter(scorers.values()))
    loading = options.backbone_options(device, dtype, feature_cache)
    # The baseline comes last.
    scorers["cosine"] = scorers.pop("cosine") if "cosine" in scorers else cosine_for(first, **loading)
    if not form:
        scorers = {name: scorer.without_form() for name, scorer in scorers.items()}

    results = compare_scorers.benchmark(scorers, data, output, ratings=sources, sets=sets or (), photos=photos)
    _print(results, output)


def _print(results: dict[str, Any], output: Path | None) -> None:
    from vqar_reward.apps.benchmarking import benchmark_report
    from vqar_reward.report.document import show

    for set_results in results["sets"].values():
        print(f"\n{set_results['title']}. {set_results['about']} {benchmark_report.size(set_results)}")
        rows = {}
        for measure in set_results["measures"].values():
            rows[measure["name"]] = {column: show(cell) for column, cell in benchmark_report.cells(measure).items()}
        if rows:
            options.print_table(rows)
    costs = (f"{name} {1000 * scorer['seconds_a_pair']:,.0f}" for name, scorer in results["scorers"].items())
    print(f"\nMilliseconds a pair, with nothing cached: {', '.join(costs)}.")
    print(
        *benchmark_report.notices(results), *benchmark_report.answer(results), "Brackets hold 95% intervals.", sep="\n"
    )
    if output:
        print(f"The report is {output / 'report.html'}")
