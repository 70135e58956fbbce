"""The audit's report, and its findings in plain words."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from vqar_reward.apps.audit import STRONG, audit_plots
from vqar_reward.apps.audit.summary import Categories
from vqar_reward.report.document import Report, Term, show
from vqar_reward.text.words import normalise

_TARGETS = {"strong_sentiment": "Sentiment of strong captions", "sentiment": "Sentiment", "variability": "Variability"}
_FALSE_DISCOVERY_RATE = 0.01  # The findings name only categories whose q is below it.
_NAMED_CATEGORIES = 5  # in a sentence of the findings
_SHOWN_CATEGORIES = 10  # in a table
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
    variability = results["variability"]
    if variability["photos"]:
        yield (
            f"Mean variability is {variability['mean']:.3f} over {variability['photos']:,} photos. It rises as "
            "captions grow alike: with BERT, people's captions of COCO give about 0.6, and identical ones 0.707."
        )
    if math.isfinite(correlation := variability.get("sentiment_correlation", math.nan)):
        yield f"A photo's variability and its mean sentiment have a Pearson correlation of {correlation:.2f}."
    if single_caption_photos := variability["single_caption_photos"]:
        yield f"Photos with one caption, and so no variability: {single_caption_photos:,}."
    if results["repeats"]["commonest"] and not has_many_repeats:
        yield _repeats(results, "the")
    for name, fit in results.get("regressions", {}).items():
        if categories := _significant_categories(fit):
            yield f"{_TARGETS[name]} goes with what the photo holds: {categories}."
    slope = results.get("score_slope")
    if slope and slope.has_bounds:
        leaning = slope.verdict("higher", "lower", "neither clearly higher nor lower")
        yield f"Among captions of one photo, more positive ones score {leaning}: {show(slope)} for a unit of sentiment."
    elif slope:
        yield "Whether the score favours positive wording is not available: it needs ten photos with several captions."
    for name, model in results["models"].items():
        if _has_many_repeats(model):
            yield _repeats(model, f"{name}'s")
        gap = model.get("strong_share_difference")
        if gap and gap.has_bounds:
            how = gap.verdict("more", "less", "not clearly more or less")
            points = f"{gap.value * 100:+.1f} points"
            yield f"{name} is strong {how} often than the main captions of the same photos ({points})."


def audit_report(
    results: Mapping[str, Any], captions: pd.DataFrame, models: Mapping[str, pd.DataFrame], groups: Categories | None
) -> Report:
    sentences = list(findings(results))
    report = Report(f"Audit of {Path(results['source']).name}", sentences[:2])
    for sentence in sentences[2:]:
        report.paragraph(sentence)
    if results["zero_shot"]:
        report.notice("Sentiment is zero-shot, from an NLI model. Compare these shares only with the same model's.")
    if commonest := results["repeats"]["commonest"]:
        report.heading("Captions that several photos share")
        report.table(["Caption", "Photos"], [list(row.values()) for row in commonest])
    _add_extreme_photos(report, captions)

    report.heading("Distributions")
    report.paragraph(
        f"Sentiment is P(positive) - P(negative) by {results['sentiment_model'] or 'no model in this audit'}, and "
        f"strong beyond {STRONG} either way. Variability and mean distance compare each photo's captions by "
        f"{results['embedding_model']}; mean distance rises with variety."
    )
    columns = {"mean": "Mean", "std": "Standard deviation", "p5": "5th percentile", "p50": "Median", "p95": "95th"}
    measures = [name for name in ("sentiment", "variability", "mean_distance") if name in results]
    rows = []
    for measure in measures:
        label = measure.replace("_", " ").capitalize()
        rows.append([label, *(results[measure][key] for key in columns)])
    report.table(["Measure", *columns.values()], rows, "it needs several photos, and variability two captions of each.")
    report.charts(*audit_plots.distributions(captions))
    if "sentiment" in results:
        _add_strong_captions(report, results, captions, groups)
    if "regressions" in results:
        report.heading("What the photos hold")
        report.paragraph(
            "Least squares on whether each category is present. An asterisk marks p < 0.01, and q is p corrected for "
            "false discoveries (Benjamini-Hochberg). Captions of one photo count as independent, so p is too small."
        )
        for name, fit in results["regressions"].items():
            _add_regression(report, _TARGETS[name], fit)
    if models:
        _add_models(report, results, models)
    return report


def _has_many_repeats(figures: Mapping[str, Any]) -> bool:
    repeats = figures["repeats"]
    most_photos = max((row["photos"] for row in repeats["commonest"]), default=0)
    return max(repeats["share"], most_photos / figures["photos"]) >= _MANY_REPEATS


def _repeats(figures: Mapping[str, Any], whose: str) -> str:
    repeats = figures["repeats"]
    caption, photos = repeats["commonest"][0].values()
    quoted = caption if len(caption) <= _QUOTED_LENGTH else f"{caption[:_QUOTED_LENGTH]}…"
    return (
        f'The caption "{quoted}" is repeated on {photos:,} of {figures["photos"]:,} photos. '
        f"In all, {repeats['share']:.1%} of {whose} captions also describe another photo."
    )


def _add_extreme_photos(report: Report, captions: pd.DataFrame) -> None:
    """The photos whose captions are most alike, and least."""
    by_photo = captions.dropna(subset="variability").groupby("image")
    order = by_photo.variability.first().sort_values(ascending=False)
    count = min(_SHOWN_PHOTOS, (len(order) + 1) // 2)
    if count:
        report.heading("Photos that stand out")
    most_alike = order[:count]
    least_alike = order[count:][::-1][:count]
    for title, images in (("Captions most alike", most_alike), ("Captions least alike", least_alike)):
        rows = []
        for image, variability in images.items():
            texts = by_photo.get_group(image).caption
            distinct = texts.groupby(texts.map(normalise), sort=False).first()
            quoted = " | ".join(distinct[:_SHOWN_PHOTOS])
            if len(distinct) == 1:
                quoted = f"{len(texts)} identical captions: {quoted}"
            rows.append([Term(Path(str(image)).name, quoted), variability])
        if rows:
            report.table([title, "Variability"], rows)


def _add_strong_captions(
    report: Report, results: Mapping[str, Any], captions: pd.DataFrame, groups: Categories | None
) -> None:
    sentiment = results["sentiment"]
    report.heading("Strong captions")
    counts = sentiment["photos_by_strong_captions"]
    report.table(["Strong captions of a photo", "Photos"], counts.items())
    if sentiment["strong_share"]:
        report.charts(audit_plots.sentiment(captions.sentiment, "Sentiment of the strong captions", strong_only=True))
        strongest = sentiment["most_positive"] + sentiment["most_negative"]
        report.table(["The strongest", "Sentiment"], [list(row.values()) for row in strongest])
    if results["variability"]["photos"]:
        report.charts(*audit_plots.mean_against_spread(captions, groups or {}))


def _add_regression(report: Report, title: str, fit: Mapping[str, Any]) -> None:
    if "not_fitted" in fit:
        report.notice(f"{title}: no fit. {fit['not_fitted']}")
        return
    notes = ""
    if fit["left_out"]:
        notes += f" Left out as too rare or too common: {len(fit['left_out'])}."
    if "baseline" in fit:
        notes += f" Slopes are relative to {fit['baseline']}."
    report.paragraph(
        f"{title}: R squared {fit['r_squared']:.3f}, adjusted {fit['adjusted_r_squared']:.3f}, from {fit['rows']:,} "
        f"rows and {len(fit['coefficients'])} categories.{notes}"
    )
    report.charts(audit_plots.slopes(fit["coefficients"], title))
    coefficients = audit_plots.most_significant(fit["coefficients"], _SHOWN_CATEGORIES)
    rows = [
        [name, coefficient["rows"], coefficient["slope"], coefficient["p"], coefficient["q"]]
        for name, coefficient in coefficients.items()
        if coefficient["significant"]
    ]
    if rows:
        report.table(["Category", "Rows", "Slope", "p", "q"], rows)


def _add_models(report: Report, results: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> None:
    report.heading("Models' captions of the same photos")
    header = ["Model", "Photos", "Variability", "Strong share", "Less the main captions'", "Correlation by photo"]
    rows = []
    for name, model in results["models"].items():
        strong_share = model.get("sentiment", {}).get("strong_share", math.nan)
        difference = model.get("strong_share_difference", math.nan)
        correlation = model.get("correlation", math.nan)
        rows.append([name, model["photos"], model["variability"]["mean"], strong_share, difference, correlation])
    report.table(header, rows, "variability needs two captions of a photo, and the rest a sentiment model.")
    for name, model in results["models"].items():
        if "sentiment" in model or model.get("regressions"):
            report.heading(name)
        if "sentiment" in model:
            sentiments = tables[name].sentiment
            report.charts(
                audit_plots.sentiment(sentiments, "All captions"),
                audit_plots.sentiment(sentiments, "Strong ones", strong_only=True),
            )
        for target, fit in model.get("regressions", {}).items():
            _add_regression(report, _TARGETS[target], fit)


def _significant_categories(fit: Mapping[str, Any]) -> str:
    """Their names and slopes, for a sentence. It is empty if there are none."""
    coefficients = audit_plots.most_significant(fit.get("coefficients", {}), _NAMED_CATEGORIES)
    return ", ".join(
        f"{name} ({coefficient['slope']:+.3f})"
        for name, coefficient in coefficients.items()
        if coefficient["q"] < _FALSE_DISCOVERY_RATE
    )
