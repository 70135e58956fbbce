"""`vqar-reward calibrate`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import options
from vqar_reward.errors import InputError


@options.with_grades
def calibrate(
    *,
    output: Annotated[Path, Option(help="The folder to save the recalibrated reward in.")],
    ratings: options.OptionalRatings = None,
    max_bad_share: Annotated[
        float | None, Option(help="Also set the gate, so that at most this share of published captions is bad: 0.05.")
    ] = None,
    confidence: Annotated[float | None, Option(help="With which the gate keeps to that share. Default: 0.95.")] = None,
    claims: options.Claims = None,
    claim_images: options.ClaimImages = None,
    model: options.Model = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    grades: options.Grades,
) -> None:
    """Refit a reward's probabilities to your raters, or those of its claims to labelled ones. It can set the gate."""
    if not (ratings or claims):
        raise InputError("There is nothing to calibrate on. Pass --ratings, --claims or both.")
    if max_bad_share is not None and not ratings:
        raise InputError("A gate is set on people's votes. Pass --ratings.")
    if confidence is not None and max_bad_share is None:
        raise InputError("--confidence belongs to the gate. Pass --max-bad-share too.")
    confidence = 0.95 if confidence is None else confidence
    options.reserve_model_folder(output, overwrite, ratings, model, *(claims or ()))

    from vqar_reward.data.ratings import load_split
    from vqar_reward.fitting.calibration import calibrate, calibrate_claims, check_promise
    from vqar_reward.reward.judged import JudgedReward

    if max_bad_share is not None:
        check_promise(max_bad_share, confidence)
    flickr8k_split = "dev" if max_bad_share is None else "test"  # Training has seen the dev photos.
    rated = load_split(grades.source(ratings), flickr8k_split) if ratings else None
    labelled = options.read_claims(claims, claim_images or grades.images, "train", "dev")
    loaded = options.load_reward(model or ("strict" if claims else None), device, dtype, feature_cache)
    reward = loaded if isinstance(loaded, JudgedReward) else options.as_trainable(loaded)
    if labelled:  # First, since a caption's score depends on its claims'.
        figures = calibrate_claims(options.as_trainable(reward), labelled)
        print(
            f"On {figures['claims']:,} claims about {figures['photos']:,} photos, "
            "the mean score minus the share that are true went from "
            f"{figures['bias_before']:+.3f} to {figures['bias_after']:+.3f}, cross-validated by photo."
        )
    if rated is not None:
        figures = calibrate(reward, rated, max_bad_share=max_bad_share, confidence=confidence)
        reward.config.provenance["recalibration"]["command"] = options.command_line()
        print(f"On {figures['pairs']:,} pairs of {figures['photos']:,} photos ('after' is cross-validated by photo):")
        before = {"ece": figures["ece_before"], "brier": figures["brier_before"]}
        after = {"ece": figures["ece_after"], "brier": figures["brier_after"]}
        options.print_table({"before": before, "after": after})
        thresholds = [f"{point} {threshold:.3f}" for point, threshold in reward.config.thresholds.items()]
        print("Thresholds:", ", ".join(thresholds) or "none")
        if gate := reward.calibration.gate:
            print(f"The gate is set. {gate.promise}")
            print(
                f"Of {gate.photos:,} rated captions, one for each photo, it passes {figures['gate_passed']:,} "
                f"({figures['gate_passed'] / gate.photos:.0%}), and raters found {figures['gate_bad']:,} of those bad."
            )
    reward.save_pretrained(output)
    print(f"Saved the reward to {output}")
