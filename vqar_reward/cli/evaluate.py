"""`vqar-reward evaluate`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import options
from vqar_reward.errors import InputError
from vqar_reward.files import reserve_results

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
    model: options.Model = None,
    form: options.Form = True,
    pascal50s: Annotated[Path | None, Option(help="The folder of Pascal-50S, to add it.")] = None,
    perturbed: Annotated[int, Option(min=0, help="Captions to edit for each perturbation. 0 skips them.")] = 200,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    grades: options.Grades,
) -> None:
    """Measure a reward against ratings or labelled claims of photos that it never trained on, beside plain cosine."""
    if bool(ratings) == bool(claims) or (claims and pascal50s):
        raise InputError("Pass either --ratings, with --pascal50s if you like, or --claims. Each has its own report.")

    from vqar_reward import evaluate
    from vqar_reward.evaluation import claims as of_claims
    from vqar_reward.evaluation.page import answer
    from vqar_reward.report.document import show

    if not ratings:
        reserve_results(output, ["report.html"], claims or (), "metrics.json", "by_source")
        labelled = options.read_claims(claims, claim_images or grades.images, "test")
        reward = options.load_reward(model or "strict", device, dtype, feature_cache)
        results = of_claims.evaluate_claims(reward, labelled, output)
        print(*of_claims.answer(results), f"The report is {output / 'report.html'}", sep="\n")
        return

    reward = options.load_reward(model, device, dtype, feature_cache)
    results = evaluate(
        reward if form else reward.without_form(),
        grades.source(ratings),
        output,
        pascal50s=pascal50s,
        perturbed=perturbed,
    )
    print(*answer(results), "Brackets hold 95% intervals.", sep="\n")
    options.print_table(
        {
            f"{section} {measure}": {scorer: show(value) for scorer, value in results[section][measure].items()}
            for section, measures in _HEADLINES.items()
            if section in results
            for measure in measures
        }
    )
    print(f"The report is {output / 'report.html'}")
