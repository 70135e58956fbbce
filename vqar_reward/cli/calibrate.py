"""`vqar-reward calibrate`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import options


@options.with_grades
def calibrate(
    *,
    ratings: options.Ratings,
    output: Annotated[Path, Option(help="The folder to save the recalibrated reward in.")],
    model: options.Model = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    grades: options.Grades,
) -> None:
    """Refit a reward's probabilities and thresholds to your raters. The order of its scores stays."""
    options.claim_model_folder(output, overwrite, ratings, model)

    from vqar_reward import calibrate
    from vqar_reward.data.ratings import load_split

    rated = load_split(grades.source(ratings), "dev")
    reward = options.load_vqar(model, device, dtype, feature_cache)
    figures = calibrate(reward, rated)
    reward.config.provenance["recalibration"]["command"] = options.command_line()
    reward.save_pretrained(output)
    print(f"On {figures['pairs']:,} pairs of {figures['photos']:,} photos ('after' is cross-validated by photo):")
    options.print_table({when: {m: figures[f"{m}_{when}"] for m in ("ece", "brier")} for when in ("before", "after")})
    print("Thresholds:", ", ".join(f"{point} {cut:.3f}" for point, cut in reward.config.thresholds.items()))
    print(f"Saved the reward to {output}")
