"""`vqar-reward ablate`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import options
from vqar_reward.files import whole_output
from vqar_reward.fitting.settings import VARIANTS, Settings


@options.with_settings
@options.with_grades
def ablate(
    *,
    ratings: options.Ratings,
    output: Annotated[Path, Option(help="The folder for ablations.csv, which has a row for each variant and seed.")],
    model: Annotated[str | None, Option(help="The reward whose vocabulary and fluency check are used.")] = None,
    captioned_photos: options.CaptionedPhotos = None,
    exploits: options.Exploits = None,
    variant: Annotated[list[str] | None, Option(help=f"Repeatable. Default: all of {', '.join(VARIANTS)}.")] = None,
    seeds: Annotated[int, Option(min=1, help="How many seeds to train each variant with.")] = 3,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    grades: options.Grades,
    settings: Settings,
) -> None:
    """Train one new head for each of the paper's variants and each seed, and compare them on the test split."""
    from vqar_reward import ablate, load_corpus
    from vqar_reward.data.writing import reserve_table, write_rows

    corpus = load_corpus(grades.source(ratings), None, captioned_photos, (), exploits, settings.pretraining_photos)
    reserve_table(output / "ablations.csv", [ratings])
    base = options.load_vqar(model, device, dtype, feature_cache)
    trials = ablate(corpus, base, settings, variant or VARIANTS, seeds)
    rows = trials.to_dict("records")
    with whole_output(output / "ablations.csv") as draft:
        write_rows(draft, lambda: rows, {})
    by_variant = trials.drop(columns="seed").groupby("variant", sort=False)
    means = by_variant.mean().map(lambda mean: f"{mean:.4f}")
    spreads = by_variant.std(ddof=0).map(lambda deviation: f" ± {deviation:.4f}")
    print(f"On the test split, mean ± standard deviation over {seeds} seeds:")
    options.print_table((means + spreads).to_dict("index"))
