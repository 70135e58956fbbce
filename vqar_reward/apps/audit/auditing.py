"""`audit_captions`, from the sources to the files that it writes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from vqar_reward.apps.audit import EMBEDDING_MODEL, SENTIMENT_MODEL, photo_labels, variability
from vqar_reward.apps.audit.audit_report import audit_report
from vqar_reward.apps.audit.caption_tables import matched, photos_of, read_captions, sample_photos
from vqar_reward.apps.audit.summary import Categories, against, summarise
from vqar_reward.apps.audit.text_models import Embedder, Sentiment
from vqar_reward.data.objects import load_objects
from vqar_reward.data.sources import Source
from vqar_reward.data.tables import Row
from vqar_reward.data.writing import write_rows
from vqar_reward.errors import InputError
from vqar_reward.files import reserve_results, whole_folder
from vqar_reward.report.results import to_json, versions
from vqar_reward.runtime import choose_device
from vqar_reward.scorers.scorer import Scorer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # It added `repeats`.
TABLE = "per_caption.csv"
_COLUMNS = ["source", "row", "image", "caption", "sentiment", "score", "variability", "mean_distance"]


def audit_captions(
    captions: str | Path | Source,
    output: str | Path,
    *,
    sentiment_model: str | None = SENTIMENT_MODEL,
    embedding_model: str = EMBEDDING_MODEL,
    instances: str | Path | None = None,
    supercategories: bool = False,
    category_column: str | None = None,
    model_captions: Sequence[str | Path] = (),
    captioner: str | None = None,
    min_length: int = 0,
    reward: Scorer | None = None,
    sample: int | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Measure sentiment and variability. Writes `audit.json`, which it returns, `report.html` and a table.

    Args:
        sentiment_model: A three-class or an NLI model. None leaves sentiment out.
        instances: A COCO instances file, whose categories or `supercategories` are regressed on.
        category_column: Or a column that lists each photo's categories.
        model_captions: Models' captions of the same photos, to compare with.
        captioner: A model that writes such captions, of `min_length` tokens or more. It needs the photos.
        reward: Scores the captions, and gives the categories if nothing else does. It needs the photos.
        sample: Audit only this many photos.
    """
    source = Source.of(captions)
    output = Path(output)
    if instances and category_column:
        raise InputError("--instances and --category-column both give the categories. Pass one.")
    if supercategories and not instances:
        raise InputError("Supercategories come from a COCO instances file. Add --instances.")
    reserve_results(
        output, [TABLE, "report.html"], [source, instances, *model_captions], "audit.json", "embedding_model"
    )
    if instances or category_column or reward is not None:
        import_module("vqar_reward.apps.audit.regression")  # A missing extra should show before the work.

    main = read_captions(source, category_column)
    models: dict[str, pd.DataFrame] = {}
    for file in model_captions:
        written = read_captions(_model_source(source, file))
        models[str(file)] = matched(written, main, str(file))
    if sample is not None:
        chosen = sample_photos(main, list(models.values()), sample)
        main = main[main.image.isin(chosen)]
        models = {name: table[table.image.isin(chosen)] for name, table in models.items()}
        if empty := [name for name, table in models.items() if table.empty]:
            raise InputError(f"{empty[0]} has none of the {sample} sampled photos. Raise --sample, or audit it apart.")
    categories: Categories | None = None
    groups: Categories | None = None
    if instances or category_column:
        categories, groups = _categories(main, instances, supercategories)
    if captioner or reward is not None:
        for _, photo in photos_of(source, main.image):
            photo.check()

    torch_device = choose_device(device)
    sentiment = Sentiment(sentiment_model, torch_device) if sentiment_model else None
    embed = Embedder(embedding_model, torch_device)
    if captioner:
        photos = photos_of(source, main.image)
        models[captioner] = photo_labels.write_captions(captioner, photos, min_length, torch_device)
    if reward is not None:
        scores, tags = photo_labels.score_and_tag(reward, photos_of(source, main.image), main)
        main = main.assign(score=scores)
        categories = categories or tags
        groups = groups or tags
    main = _measured(main, sentiment, embed)
    models = {name: _measured(table, sentiment, embed) for name, table in models.items()}

    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "source": str(source.name),
        "sentiment_model": sentiment_model,
        "zero_shot": bool(sentiment and sentiment.zero_shot),
        "embedding_model": embedding_model,
        "versions": versions(),
        **summarise(main, categories),
        "models": {},
    }
    for name, table in models.items():
        results["models"][name] = summarise(table, categories)
        if sentiment:
            results["models"][name] |= against(table, main)
    with whole_folder(output, "audit.json") as draft:
        (draft / "audit.json").write_text(to_json(results, indent=2))
        write_rows(draft / TABLE, lambda: _rows([(str(source.name), main), *models.items()]), {})
        audit_report(results, main, models, groups).write(draft / "report.html")
    return results


def _model_source(source: Source, name: str | Path) -> Source:
    """A model's captions are laid out as the main ones, unless they are COCO results."""
    if Path(name).suffix.lower() == ".json":
        return Source(name, source.images, encoding=source.encoding)
    return replace(source, name=name)


def _categories(
    captions: pd.DataFrame, instances: str | Path | None, supercategories: bool
) -> tuple[Categories, Categories]:
    """What is regressed on, and the coarsest groups that are known."""
    if not instances:
        listed = {image: frozenset().union(*rows) for image, rows in captions.groupby("image").categories}
        return listed, listed
    objects, parents = load_objects(instances)
    images = captions.image.unique()
    fine = {image: frozenset(objects[name]) for image in images if (name := Path(image).name) in objects}
    if not fine:
        raise InputError(f"{instances} lists none of the photos. Pass theirs, or name their folder with --images.")
    if len(fine) < len(images):
        logger.warning("%s lacks %d photos, which the regressions leave out.", instances, len(images) - len(fine))
    coarse = {image: frozenset(parents[category] for category in names) for image, names in fine.items()}
    regressed_on = coarse if supercategories else fine
    return regressed_on, coarse


def _measured(captions: pd.DataFrame, sentiment: Sentiment | None, embed: Embedder) -> pd.DataFrame:
    by_photo = captions.groupby("image").caption.agg(list)
    by_photo = by_photo[by_photo.map(len) > 1]
    measures = variability.of_photos(by_photo.to_list(), embed, progress=True)
    captions = captions.join(pd.DataFrame(measures, by_photo.index, ["variability", "mean_distance"]), on="image")
    if "score" in captions and captions.score.isna().all():
        captions = captions.drop(columns="score")
    if sentiment:
        captions = captions.assign(sentiment=sentiment(captions.caption.to_list(), progress=True))
    return captions


def _rows(tables: list[tuple[str, pd.DataFrame]]) -> Iterator[Row]:
    for name, table in tables:
        shown = table.assign(source=name).filter(_COLUMNS)
        for cells in shown.itertuples(index=False):
            yield {column: None if pd.isna(cell) else cell for column, cell in zip(shown, cells, strict=True)}
