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
    model: Annotated[str | None, Option(help="The reward to start from. Default: the fast one.")] = None,
    backbone: Annotated[str | None, Option(help="Start instead from nothing but this SigLIP model.")] = None,
    captioned_photos: options.CaptionedPhotos = None,
    extra_captions: Annotated[
        list[Path] | None, Option(help="More sound captions for the form critic. Their photos are not needed.")
    ] = None,
    exploits: options.Exploits = None,
    statements: Annotated[
        Path | None, Option(help="For the verifier: a table of image, sentence and a label of true or false.")
    ] = None,
    statement_images: Annotated[Path | None, Option(help="The folder of the photos that --statements names.")] = None,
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
    if statements and not (settings.verifier or extra_captions):
        raise InputError("--statements teach a verifier. Name one with --verifier.")
    settings = settings.variant(variant)
    options.claim_model_folder(output, overwrite, ratings, model, backbone, settings.verifier)

    from vqar_reward import build, load_corpus, train
    from vqar_reward.training.stages import with_new_form

    sources = captioned_photos, extra_captions or (), exploits, settings.pretraining_photos
    corpus = load_corpus(
        grades.source(ratings), None, *sources, statements=statements, statement_images=statement_images
    )
    if backbone:
        base = build(corpus, backbone, settings, **options.backbone_options(device, dtype, feature_cache))
    else:
        base = options.load_vqar(model, device, dtype, feature_cache)
        base = with_new_form(base, corpus, settings) if extra_captions else base
    reward = train(corpus, base, settings, grid=grid)
    reward.config.provenance |= {"command": options.command_line(), "credit": credit}
    reward.save_pretrained(output)
    if figures := reward.config.provenance["test"]:
        print("On the test split:")
        options.print_table(figures)
    print(f"Saved the reward to {output}")
