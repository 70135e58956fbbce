"""`vqar-reward evaluate`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import options
from vqar_reward.cli.benchmark import benchmark
from vqar_reward.errors import InputError
from vqar_reward.files import reserve_results

_MODELS = (
    "fast, unpadded, strict, cosine, a folder, a Hub id or a URL. Repeatable. Default: fast, or strict for claims."
)
_HEADLINES = {
    "ratings": ("spearman", "kendall_b", "mse", "auc", "brier", "ece"),
    "experts": ("kendall_c",),
    "pascal50s": ("mean", "MM"),
}


@options.with_grades
def evaluate(
    *,
    output: Annotated[Path, Option(help="The folder for metrics.json and report.html.")],
    ratings: options.OptionalRatings = None,
    claims: options.Claims = None,
    claim_images: options.ClaimImages = None,
    model: Annotated[list[str] | None, Option(help=_MODELS)] = None,
    form: options.Form = True,
    pascal50s: Annotated[Path | None, Option(help="The folder of Pascal-50S, to add it.")] = None,
    perturbed: Annotated[int, Option(min=0, help="Captions to edit for each perturbation. 0 skips them.")] = 200,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    grades: options.Grades,
) -> None:
    """Measure rewards on ratings, choices or labelled claims of photos that they never trained on, beside cosine."""
    if bool(ratings) == bool(claims) or (claims and pascal50s):
        raise InputError("Pass either --ratings, with --pascal50s if you like, or --claims. Each has its own report.")

    from vqar_reward import Scorer, evaluate
    from vqar_reward.data.ratings import task_of
    from vqar_reward.evaluation import claim_accuracy, side_by_side
    from vqar_reward.evaluation.evaluation_report import answer, cells
    from vqar_reward.report.document import show

    def load(default: str) -> dict[str, Scorer]:
        names = dict.fromkeys(model or [default])
        return {name: options.load_reward(name, device, dtype, feature_cache) for name in names}

    if not ratings:
        reserve_results(output, ["report.html"], claims or (), "metrics.json", "by_source")
        labelled = options.read_claims(claims, claim_images or grades.images, "test")
        verifiers = load("strict")
        if len(verifiers) > 1:
            sentences = side_by_side.claims_answer(side_by_side.evaluate_verifiers(verifiers, labelled, output))
        else:
            (verifier,) = verifiers.values()
            sentences = claim_accuracy.answer(claim_accuracy.evaluate_claims(verifier, labelled, output))
        print(*sentences, f"The report is {output / 'report.html'}", sep="\n")
        return

    if task_of(grades.source(ratings)) == "pairs":
        if pascal50s:
            raise InputError("Choices have a report of their own. Leave out --pascal50s, or pass both to `benchmark`.")
        # Choices tell nothing of thresholds or calibration, and what is left to measure is a set of `benchmark`.
        loading = {"device": device, "dtype": dtype, "feature_cache": feature_cache}
        benchmark(ratings=[ratings], model=model or ["fast"], output=output, form=form, **loading, **vars(grades))
        return

    rewards = load("fast")
    if not form:
        rewards = {name: reward.without_form() for name, reward in rewards.items()}
    results = evaluate(rewards, grades.source(ratings), output, pascal50s=pascal50s, perturbed=perturbed)
    print(*answer(results), "Brackets hold 95% intervals.", sep="\n")
    table = {}
    for section, measures in _HEADLINES.items():
        if section not in results:
            continue
        for measure in measures:
            by_scorer = cells(results, section, measure)
            table[f"{section} {measure}"] = {scorer: show(value) for scorer, value in by_scorer.items()}
    options.print_table(table)
    print(f"The report is {output / 'report.html'}")
