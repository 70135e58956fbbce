"""`vqar-reward audit`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vqar_reward.apps.audit import EMBEDDING_MODEL, SENTIMENT_MODEL
from vqar_reward.cli import options, rows


@rows.with_source
def audit(
    captions: Annotated[str, Argument(help=rows.SOURCES)],
    *,
    output: Annotated[Path, Option(help="The folder for audit.json, report.html and per_caption.csv.")],
    sentiment: Annotated[bool, Option(help="Without it, only variability is measured.")] = True,
    sentiment_model: Annotated[str, Option(help="A three-class sentiment model, or an NLI model.")] = SENTIMENT_MODEL,
    embedding_model: Annotated[str, Option(help="A BERT-style encoder, for variability.")] = EMBEDDING_MODEL,
    instances: Annotated[Path | None, Option(help="A COCO instances file, for the photos' categories.")] = None,
    supercategories: Annotated[bool, Option("--supercategories", help="Regress on its supercategories.")] = False,
    category_column: Annotated[str | None, Option(help="Or the column that lists the categories.")] = None,
    model_captions: Annotated[list[str] | None, Option(help="A model's captions to compare with. Repeatable.")] = None,
    captioner: Annotated[str | None, Option(help="A model that captions the photos, to compare with.")] = None,
    min_length: Annotated[int, Option(min=0, help="The fewest tokens that it writes. The paper asks for 8.")] = 0,
    use_photos: Annotated[bool, Option("--use-photos", help="Have the reward score and tag the photos.")] = False,
    sample: Annotated[int | None, Option(min=1, help="Audit only this many photos.")] = None,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    feature_cache: options.FeatureCache = None,
    layout: rows.Layout,
) -> None:
    """Find out whether captions carry opinion or lack variety. It needs no photos."""
    from vqar_reward import audit_captions
    from vqar_reward.apps.audit.audit_report import findings

    results = audit_captions(
        layout.source(captions),
        output,
        sentiment_model=sentiment_model if sentiment else None,
        embedding_model=embedding_model,
        instances=instances,
        supercategories=supercategories,
        category_column=category_column,
        model_captions=model_captions or (),
        captioner=captioner,
        min_length=min_length,
        reward=options.load_reward(model, device, dtype, feature_cache) if use_photos else None,
        sample=sample,
        device=device,
    )
    print(*findings(results), f"The report is {output / 'report.html'}", sep="\n")
