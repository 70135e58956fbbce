"""`vqar-reward train`"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from vqar_reward.cli import options
from vqar_reward.errors import InputError
from vqar_reward.fitting.settings import VARIANTS, Settings

if TYPE_CHECKING:
    from vqar_reward import VQARReward

_CHOICE_SETTINGS = "dropout", "learning_rate", "epochs", "patience", "seed"  # those that choices alone can use
_RIVALS = {"starting": "the starting reward", "packaged": "the packaged reward", "cosine": "cosine"}


@options.with_settings
@options.with_grades
def train(
    *,
    output: Annotated[Path, Option(help="The folder to save the new reward in.")],
    ratings: options.OptionalRatings = None,
    claims: options.Claims = None,
    claim_images: options.ClaimImages = None,
    choices: Annotated[
        Path | None, Option(help="The votes of `rate --task pairs`, or a table of image, caption, rival and vote.")
    ] = None,
    grade_files: Annotated[
        list[Path] | None,
        Option("--grades", help="A .jsonl file of captions with grades and counts of facts. Repeatable."),
    ] = None,
    grade_images: Annotated[
        Path | None, Option(help="The folder of the photos that --grades names. Default: --images.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The reward to start from. Default: fast, or for --claims and --grades strict.")
    ] = None,
    backbone: Annotated[str | None, Option(help="Start instead from nothing but this SigLIP model.")] = None,
    captioned_photos: options.CaptionedPhotos = None,
    extra_captions: Annotated[
        list[Path] | None, Option(help="More sound captions for the fluency check. Their photos are not needed.")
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
    """Train a reward on human ratings or choices, its verifier on labelled claims, or its grade on graded captions."""
    if not (ratings or claims or choices or grade_files):
        raise InputError("There is nothing to learn from. Pass --ratings, --choices, --claims or --grades.")
    usable = Settings()  # without ratings
    if choices:
        usable = replace(usable, **{name: getattr(settings, name) for name in _CHOICE_SETTINGS})
    needs_ratings = settings != usable or backbone or captioned_photos or extra_captions or exploits or grid
    if needs_ratings and not ratings:
        raise InputError(
            "With --claims or --grades alone, no setting applies, and with --choices only existing heads learn, "
            "by --dropout, --learning-rate, --epochs, --patience and --seed. Other settings need --ratings."
        )
    if model and backbone:
        raise InputError("--model and --backbone both say what to start from. Pass one.")
    if statements and not (settings.verifier or extra_captions):
        raise InputError("--statements teach a verifier. Name one with --verifier.")
    settings = settings.variant(variant)
    inputs = ratings, choices, model, backbone, settings.verifier, *(claims or ()), *(grade_files or ())
    options.reserve_model_folder(output, overwrite, *inputs)

    from vqar_reward import build, load_corpus, load_grades, train, train_grade, train_verifier
    from vqar_reward.data.choices import load_choices
    from vqar_reward.data.sources import Source
    from vqar_reward.data.splits import SPLITS
    from vqar_reward.fitting.stages import with_new_form
    from vqar_reward.fitting.train import train_on_choices

    labelled = options.read_claims(claims, claim_images or grades.images, *SPLITS)
    grade_labels = load_grades(grade_files, grade_images or grades.images) if grade_files else None
    if not model:
        needs_verifier = (claims or grade_files) and not (settings.verifier or backbone)
        model = "strict" if needs_verifier else None
    about = {"command": options.command_line(), "credit": credit}
    choice_source = Source(choices, grades.images, encoding=grades.encoding) if choices else None
    if not ratings:
        choice_table = load_choices(choice_source) if choice_source else None
        reward = options.load_vqar(model, device, dtype, feature_cache)
        if choice_table is not None:
            reward = train_on_choices(choice_table, reward, settings)
            reward.config.provenance |= about
        if claims:
            reward = train_verifier(labelled, reward)
            reward.config.provenance["claims"][-1] |= about
    else:
        sources = captioned_photos, extra_captions or (), exploits, settings.pretraining_photos
        corpus = load_corpus(
            grades.source(ratings),
            None,
            *sources,
            statements=statements,
            statement_images=statement_images,
            claims=labelled,
            choices=choice_source,
        )
        if backbone:
            base = build(corpus, backbone, settings, **options.backbone_options(device, dtype, feature_cache))
        else:
            base = options.load_vqar(model, device, dtype, feature_cache)
            if extra_captions:
                base = with_new_form(base, corpus, settings)
        reward = train(corpus, base, settings, grid=grid)
        reward.config.provenance |= about
    if grade_labels is not None:  # Last, since the grade reads all the other parts.
        reward = train_grade(grade_labels, reward)
        reward.config.provenance["grades"][-1] |= about
    reward.save_pretrained(output)
    _print_tests(reward, has_ratings=bool(ratings), has_choices=bool(choices), has_claims=bool(claims))
    if grade_files or choices or (ratings and not settings.freeze_heads):
        print(*_order_in_words(reward.config.provenance.get("order")), sep="\n")
    print(f"Saved the reward to {output}")


def _print_tests(reward: "VQARReward", has_ratings: bool, has_choices: bool, has_claims: bool) -> None:
    """The test split's figures, for each kind of data that the reward has just learned from."""
    provenance = reward.config.provenance
    if has_ratings and provenance["test"]:
        print("On the test split's ratings:")
        options.print_table(provenance["test"])
    if has_choices and (figures := provenance["choices"]["test"]):
        print("On the test split's choices that have a winner, by the score:")
        options.print_table(figures)
    if has_claims and (figures := provenance["claims"][-1].get("test")):
        print("On the test split's claims:")
        table = {}
        for name, row in figures.items():
            table[name] = {key: row[key]["value"] for key in ("auc", "cosine_auc", "bias")}
        options.print_table(table)


def _order_in_words(order: dict[str, Any] | None) -> Iterator[str]:
    from vqar_reward.report.document import counted, show
    from vqar_reward.report.results import as_interval

    if not order:
        yield "No two captions of the test split are rated apart, so the grade is untested. Rate more photos."
        return
    accuracy = {name: as_interval(figure) for name, figure in order["accuracy"].items()}
    yield f"The new grade orders {accuracy['new'].value:.1%} of {counted(order['pairs'], 'test pair')} as readers did."
    for name, figure in order["leads"].items():
        lead = as_interval(figure)
        rival = _RIVALS[name]
        if lead.has_bounds:
            how = lead.verdict("It beats", "It loses to", "It is not clearly better or worse than")
        else:
            how = "There are too few photos to compare it with"
        yield f"{how} {rival}, which has {accuracy[name].value:.1%}: the paired lead is {show(lead)}."
