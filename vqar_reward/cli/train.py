"""`vqar-reward train`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import options
from vqar_reward.errors import InputError
from vqar_reward.training.settings import VARIANTS, Settings


@options.with_settings
@options.with_grades
def train(
    *,
    ratings: options.Ratings,
    output: Annotated[Path, Option(help="The folder to save the new reward in.")],
    model: Annotated[str | None, Option(help="The reward to start from. Default: the packaged one.")] = None,
    backbone: Annotated[str | None, Option(help="Start instead from nothing but this SigLIP model.")] = None,
    captioned_photos: options.CaptionedPhotos = None,
    extra_captions: Annotated[
        list[Path] | None, Option(help="With --backbone: more sound captions, whose photos are not needed.")
    ] = None,
    exploits: options.Exploits = None,
    variant: Annotated[str, Option(help=f"One of {', '.join(VARIANTS)}.")] = "full",
    grid: Annotated[bool, Option("--grid", help="First run the paper's grid search on the dev split.")] = False,
    credit: Annotated[str | None, Option(help="A paragraph for the model card on who made the data.")] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    grades: options.Grades,
    settings: Settings,
) -> None:
    """Train a reward on human ratings, and compare it with the packaged one and cosine."""
    if model and backbone:
        raise InputError("--model and --backbone both say what to start from. Pass one.")
    if extra_captions and not backbone:
        raise InputError("--extra-captions feed the vocabulary and form critic of a new reward. Add --backbone.")
    settings = settings.variant(variant)
    options.claim_model_folder(output, overwrite, ratings, model, backbone)

    from vqar_reward import build, load_corpus, train

    corpus = load_corpus(
        grades.source(ratings), None, captioned_photos, extra_captions or (), exploits, settings.pretraining_photos
    )
    if backbone:
        base = build(corpus, backbone, settings, **options.backbone_options(device, dtype, feature_cache))
    else:
        base = options.load_vqar(model, device, dtype, feature_cache)
    reward = train(corpus, base, settings, grid=grid)
    reward.config.provenance |= {"command": options.command_line(), "credit": credit}
    reward.save_pretrained(output)
    if figures := reward.config.provenance["test"]:
        print("On the test split:")
        options.print_table(figures)
    print(f"Saved the reward to {output}")
