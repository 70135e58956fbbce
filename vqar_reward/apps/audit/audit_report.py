"""The audit's report, and its findings in plain words."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from vqar_reward.apps.audit import STRONG
from vqar_reward.apps.audit import audit_plots as figures
from vqar_reward.apps.audit.summary import Categories
from vqar_reward.report.document import Report, Term, show
from vqar_reward.text.words import normalise

_TARGETS = {"strong_sentiment": "Sentiment of strong captions", "sentiment": "Sentiment", "variability": "Variability"}
_SHOWN_CATEGORIES = 10
_SHOWN_PHOTOS = 5
_QUOTED_LENGTH = 120
_MANY_REPEATS = 0.05  # of the captions, or of the photos. From there on they lead the findings.


def findings(results: Mapping[str, Any]) -> Iterator[str]:
    has_many_repeats = _has_many_repeats(results)
    if has_many_repeats:
        yield _repeats(results, "the")
    if sentiment := results.get("sentiment"):
        yield (
            f"{sentiment['strong_share']:.1%} of {results['captions']:,} captions carry strong sentiment: "
            f"{sentiment['positive_share']:.1%} positive and {sentiment['negative_share']:.1%} negative."
        )
    spread = results["variability"]
    if spread["photos"]:
        yield (
            f"Mean variability is {spread['mean']:.3f} over {spread['photos']:,} photos. It rises as captions grow "
            "alike: with BERT, people's captions of COCO give about 0.6, and identical ones 0.707."
        )
    if math.isfinite(correlation := spread.get("sentiment_correlation", math.nan)):
        yield f"A photo's variability and its mean sentiment have a Pearson correlation of {correlation:.2f}."
    if single := spread["single_caption_photos"]:
        yield f"Photos with one caption, and so no variability: {single:,}."
    if results["repeats"]["commonest"] and not has_many_repeats:
        yield _repeats(results, "the")
    for name, fit in results.get("regressions", {}).items():
        if surest := _surest(fit):
            yield f"{_TARGETS[name]} goes with what the photo holds: {surest}."
    if (slope := results.get("score_slope")) and slope.has_bounds:
        leaning = slope.verdict("higher", "lower", "neither clearly higher nor lower")
        yield f"Among captions of one photo, more positive ones score {leaning}: {show(slope)} for a unit of sentiment."
    elif slope:
        yield "Whether the score favours positive wording is not available: it needs ten photos with several captions."
    for name, model in results["models"].items():
        if _has_many_repeats(model):
            yield _repeats(model, f"{name}'s")
        if (gap := model.get("strong_share_difference")) and gap.has_bounds:
            how = gap.verdict("more", "less", "not clearly more or less")
            points = f"{gap.value * 100:+.1f} points"
            yield f"{name} is strong {how} often than the main captions of the same photos ({points})."


def audit_report(
    results: Mapping[str, Any], captions: pd.DataFrame, models: Mapping[str, pd.DataFrame], groups: Categories | None
) -> Report:
    found = list(findings(results))
    report = Report(f"Audit of {Path(results['source']).name}", found[:2])
    for sentence in found[2:]:
        report.paragraph(sentence)
    if results["zero_shot"]:
        report.notice("Sentiment is zero-shot, from an NLI model. Compare these shares only with the same model's.")
    if commonest := results["repeats"]["commonest"]:
        report.heading("Captions that several photos share")
        report.table(["Caption", "Photos"], [list(row.values()) for row in commonest])
    _standing_out(report, captions)

    report.heading("Distributions")
    report.paragraph(
        f"Sentiment is P(positive) - P(negative) by {results['sentiment_model'] or 'no model in this audit'}, and "
        f"strong beyond {STRONG} either way. Variability and mean distance compare each photo's captions by "
        f"{results['embedding_model']}; mean distance rises with variety."
    )
    columns = {"mean": "Mean", "std": "Standard deviation", "p5": "5th percentile", "p50": "Median", "p95": "95th"}
    measures = [name for name in ("sentiment", "variability", "mean_distance") if name in results]
    rows = [[name.replace("_", " ").capitalize(), *(results[name][key] for key in columns)] for name in measures]
    report.table(["Measure", *columns.values()], rows, "it needs several photos, and variability two captions of each.")
    report.charts(*figures.distributions(captions))
    if "sentiment" in results:
        _strong(report, results, captions, groups)
    if "regressions" in results:
        report.heading("What the photos hold")
        report.paragraph(
            "Least squares on whether each category is present. An asterisk marks p < 0.01, and q is p corrected for "
            "false discoveries (Benjamini-Hochberg). Captions of one photo count as independent, so p is too small."
        )
        for name, fit in results["regressions"].items():
            _regression(report, _TARGETS[name], fit)
    if models:
        _models(report, results, models)
    return report


def _has_many_repeats(figures: Mapping[str, Any]) -> bool:
    repeats = figures["repeats"]
    most = max((row["photos"] for row in repeats["commonest"]), default=0)
    return max(repeats["share"], most / figures["photos"]) >= _MANY_REPEATS


def _repeats(figures: Mapping[str, Any], whose: str) -> str:
    repeats = figures["repeats"]
    caption, photos = repeats["commonest"][0].values()
    quoted = caption if len(caption) <= _QUOTED_LENGTH else f"{caption[:_QUOTED_LENGTH]}…"
    return (
        f'The caption "{quoted}" is repeated on {photos:,} of {figures["photos"]:,} photos. '
        f"In all, {repeats['share']:.1%} of {whose} captions also describe another photo."
    )


def _standing_out(report: Report, captions: pd.DataFrame) -> None:
    """The photos whose captions are most alike, and least."""
    by_photo = captions.dropna(subset="variability").groupby("image")
    order = by_photo.variability.first().sort_values(ascending=False)
    count = min(_SHOWN_PHOTOS, (len(order) + 1) // 2)
    if count:
        report.heading("Photos that stand out")
    for title, images in {
        "Captions most alike": order[:count],
        "Captions least alike": order[count:][::-1][:count],
    }.items():
        rows = []
        for image, variability in images.items():
            texts = by_photo.get_group(image).caption
            distinct = texts.groupby(texts.map(normalise), sort=False).first()
            said = f"{len(texts)} identical captions: " if len(distinct) == 1 else ""
            rows.append([Term(Path(str(image)).name, said + " | ".join(distinct[:_SHOWN_PHOTOS])), variability])
        if rows:
            report.table([title, "Variability"], rows)


def _strong(report: Report, results: Mapping[str, Any], captions: pd.DataFrame, groups: Categories | None) -> None:
    sentiment = results["sentiment"]
    report.heading("Strong captions")
    counts = sentiment["photos_by_strong_captions"]
    report.table(["Strong captions of a photo", "Photos"], counts.items())
    if sentiment["strong_share"]:
        report.charts(figures.sentiment(captions.sentiment, "Sentiment of the strong captions", strong_only=True))
        strongest = sentiment["most_positive"] + sentiment["most_negative"]
        report.table(["The strongest", "Sentiment"], [list(row.values()) for row in strongest])
    if results["variability"]["photos"]:
        report.charts(*figures.mean_against_spread(captions, groups or {}))


def _regression(report: Report, title: str, fit: Mapping[str, Any]) -> None:
    if "not_fitted" in fit:
        report.notice(f"{title}: no fit. {fit['not_fitted']}")
        return
    left_out = f" Left out as too rare or too common: {len(fit['left_out'])}." if fit["left_out"] else ""
    left_out += f" Slopes are relative to {fit['baseline']}." if "baseline" in fit else ""
    report.paragraph(
        f"{title}: R squared {fit['r_squared']:.3f}, adjusted {fit['adjusted_r_squared']:.3f}, from {fit['rows']:,} "
        f"rows and {len(fit['coefficients'])} categories.{left_out}"
    )
    report.charts(figures.slopes(fit["coefficients"], title))
    surest = figures.surest(fit["coefficients"], _SHOWN_CATEGORIES).items()
    if rows := [
        [name, *(row[key] for key in ("rows", "slope", "p", "q"))] for name, row in surest if row["significant"]
    ]:
        report.table(["Category", "Rows", "Slope", "p", "q"], rows)


def _models(report: Report, results: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> None:
    report.heading("Models' captions of the same photos")
    header = ["Model", "Photos", "Variability", "Strong share", "Less the main captions'", "Correlation by photo"]
    rows = [
        [name, model["photos"], model["variability"]["mean"], model.get("sentiment", {}).get("strong_share", math.nan)]
        + [model.get(key, math.nan) for key in ("strong_share_difference", "correlation")]
        for name, model in results["models"].items()
    ]
    report.table(header, rows, "variability needs two captions of a photo, and the rest a sentiment model.")
    for name, model in results["models"].items():
        if "sentiment" in model or model.get("regressions"):
            report.heading(name)
        if "sentiment" in model:
            values = tables[name].sentiment
            report.charts(figures.sentiment(values, "All captions"), figures.sentiment(values, "Strong ones", True))
        for target, fit in model.get("regressions", {}).items():
            _regression(report, _TARGETS[target], fit)


def _surest(fit: Mapping[str, Any]) -> str:
    rows = figures.surest(fit.get("coefficients", {}), 5).items()
    return ", ".join(f"{name} ({row['slope']:+.3f})" for name, row in rows if row["q"] < 0.01)
