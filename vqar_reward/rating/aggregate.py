"""From votes to a table for each split, and a report on how reliable they are."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vqar_reward.data.ratings import MAX_SKIPS, is_store, load_ratings, pair_keys, pool, read_tallies
from vqar_reward.data.sources import Source, SourceLike
from vqar_reward.data.splits import SPLITS
from vqar_reward.data.store import Store, rater_name
from vqar_reward.data.writing import write_rows
from vqar_reward.errors import InputError
from vqar_reward.files import claim, claim_results, holds, read_json, whole_folder
from vqar_reward.rating import reliability
from vqar_reward.report import plots
from vqar_reward.report.document import Chart, Report, counted
from vqar_reward.report.results import to_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3  # The second added `dropped_raters`, and the third `files`.
_VOTES = "votes.csv"
_CHANCE_ALPHA = 0.2


def aggregate(
    ratings: SourceLike,
    output: str | Path,
    *,
    images: str | Path | None = None,
    retest: str | Path | None = None,
    drop_raters: Collection[str] = (),
) -> dict[str, Any]:
    """Write `all.jsonl`, such a table for each split, `metrics.json`, `report.html` and a store's `votes.csv`.

    Args:
        retest: A second, independent round of ratings of some of the same pairs.
        drop_raters: Raters whose votes are left out.
    """
    source, output = Source.of(ratings, images), Path(output)
    tables = [f"{name}.jsonl" for name in ("all", *SPLITS)] + [_VOTES] * is_store(Path(source))
    claim_results(output, [*tables, "report.html"], [source, retest], "metrics.json", "alpha")
    has_old_votes = _wrote_votes(output)
    if _VOTES in tables:
        claim([output / _VOTES], [], lambda _: has_old_votes)
    tallies = read_tallies(source)
    dropped = _named_raters(tallies, drop_raters, source)
    tallies = tallies[~tallies.rater.isin(dropped)]
    pairs = pool(tallies, source)
    has_counts = not tallies.is_share.any()
    yes = (pairs.rating * pairs.votes).round()
    eighths = np.bincount((pairs.rating * 8).round().astype(int), minlength=9)
    results = {
        "format_version": FORMAT_VERSION,
        "files": tables,
        "pairs": len(pairs),
        "dropped_pairs": len(tallies.drop_duplicates(["image", "caption"])) - len(pairs),
        "dropped_raters": dropped,
        "alpha": reliability.krippendorff_alpha(yes.to_numpy(), (pairs.votes - yes).to_numpy())
        if has_counts
        else np.nan,
        "retest": _retest(pairs, load_ratings(replace(source, name=retest)) if retest else None),
        "histogram": {f"{n}/8": int(count) for n, count in enumerate(eighths)},
        "splits": {name: _statistics(pairs[pairs.split == name], has_counts) for name in SPLITS},
        "raters": reliability.rater_agreement(tallies).to_dict("index"),
    }

    for warning in _warnings(results):
        logger.warning("Warning: %s", warning)

    columns = (
        {"yes": yes.astype(int), "no": (pairs.votes - yes).astype(int)} if has_counts else {"rating": pairs.rating}
    )
    table = pd.DataFrame({"image": [str(Path(p).absolute()) for p in pairs.image], "caption": pairs.caption, **columns})
    with whole_folder(output, "metrics.json") as draft:
        write_rows(draft / "all.jsonl", table.to_dict("records").copy, {})
        for name in SPLITS:
            write_rows(draft / f"{name}.jsonl", table[pairs.split == name].to_dict("records").copy, {})
        if _VOTES in tables:
            votes = [row for row in Store(Path(source)).votes() if row["rater"] not in dropped]
            write_rows(draft / _VOTES, lambda: votes, {})
        (draft / "metrics.json").write_text(to_json(results, indent=2))
        _report(results).write(draft / "report.html")
        is_input = (output / _VOTES).resolve() in {Path(name).resolve() for name in (source, retest) if name}
        if has_old_votes and not is_input:
            (output / _VOTES).unlink()
    return results


def _wrote_votes(output: Path) -> bool:
    """Whether an earlier run left its votes there. Before its files were listed, only their header tells."""
    earlier, votes = read_json(output / "metrics.json"), output / _VOTES
    is_listed = "alpha" in earlier and _VOTES in earlier.get("files", [_VOTES])
    return is_listed and votes.is_file() and ("files" in earlier or holds(votes, "image,caption,source,rater,vote"))


def _named_raters(tallies: pd.DataFrame, asked: Collection[str], source: Source) -> list[str]:
    """As the ratings spell them."""
    raters = sorted(filter(None, tallies.rater.unique()))
    if asked and not raters:
        raise InputError(f"{source} does not say who rated. Name that column with --rater-column.")
    if unknown := [name for name in asked if rater_name(name) not in map(rater_name, raters)]:
        raise InputError(f"{source} has no rater named '{unknown[0]}'. Its raters include {raters[:20]}.")
    return [name for name in raters if rater_name(name) in map(rater_name, asked)]


def _retest(first: pd.DataFrame, second: pd.DataFrame | None) -> dict[str, float]:
    if second is None:
        return reliability.retest_differences(np.empty(0), np.empty(0))
    rounds = [table.rating.groupby(pair_keys(table)).mean() for table in (first, second)]
    both = pd.concat(rounds, axis=1, join="inner").to_numpy()
    if not len(both):
        raise InputError("The second round shares no pair with the first. Rate the same photos and captions again.")
    return reliability.retest_differences(*both.T)


def _statistics(pairs: pd.DataFrame, has_counts: bool) -> dict[str, float]:
    return {
        "photos": pairs.image.nunique(),
        "captions": pairs.caption.nunique(),
        "pairs": len(pairs),
        "votes": int(pairs.votes.sum()) if has_counts else np.nan,
        "mean_rating": float(pairs.rating.mean()),
        "accepted": float((pairs.rating > 0.5).mean()),
    }


def _warnings(results: dict[str, Any]) -> Iterator[str]:
    if results["alpha"] < _CHANCE_ALPHA:
        yield (
            f"Raters agree little more than by chance (alpha {results['alpha']:.2f}), so a reward can learn little "
            "from these votes. Check that they understood the question."
        )
    if empty := [name for name, row in results["splits"].items() if not row["pairs"]]:
        yield f"No photo falls in the {' or the '.join(empty)} split, and training needs all three. Rate more photos."


def _answer(results: dict[str, Any]) -> Iterator[str]:
    splits, alpha = results["splits"].values(), results["alpha"]
    accepted = np.nansum([row["accepted"] * row["pairs"] for row in splits]) / results["pairs"]
    photos = sum(row["photos"] for row in splits)
    yield f"Raters accepted {accepted:.0%} of {counted(results['pairs'], 'caption')} of {counted(photos, 'photo')}."
    if np.isnan(alpha):
        yield "How far they agree is not available: it needs pairs with two votes or more, and both answers."
    else:
        how = "little more than by chance" if alpha < _CHANCE_ALPHA else "in part" if alpha < 2 / 3 else "well"
        yield f"They agree {how}: Krippendorff's alpha is {alpha:.2f}, where 0 is chance and 1 is always."


def _report(results: dict[str, Any]) -> Report:
    report = Report("Ratings", _answer(results))
    for warning in _warnings(results):
        report.notice(warning)
    if results["dropped_raters"]:
        report.notice(f"The votes of these raters are left out: {', '.join(results['dropped_raters'])}.")
    report.paragraph(
        f"A pair's rating is its share of yes, and it is accepted above one half. Pairs dropped for more than "
        f"{MAX_SKIPS} skips, or for nothing but skips: {results['dropped_pairs']:,}."
    )
    header = ["Split", "Photos", "Captions", "Pairs", "Votes", "Mean rating", "Share accepted"]
    rows = [[name, *row.values()] for name, row in results["splits"].items()]
    report.table(header, rows, "the split is empty, or the ratings are shares and not votes.")
    report.charts(Chart(plots.bars(results["histogram"], "Share of yes", "Pairs"), "How many pairs have each rating"))

    report.heading("Reliability")
    retest = results["retest"]
    figures = {
        "Krippendorff's alpha": results["alpha"],
        "Pairs rated in both rounds": retest["pairs"],
        "First round less second: mean": retest["mean"],
        "Standard deviation": retest["std"],
        "Share within 0.25": retest["within_0.25"],
    }
    missing = "alpha needs pairs with two votes or more, and the rest a second round of ratings, given as --retest."
    report.table(["Figure", "Value"], figures.items(), missing)

    report.heading("Raters")
    raters = results["raters"]
    if not raters:
        report.paragraph("Not available: the ratings have no `rater` column. --rater-column names another.")
        return report
    report.paragraph(
        "Agreement is the mean of two shares: yes where most others said yes, and no where most said no. Guessing "
        "scores 0.5."
    )
    if outliers := [name for name, row in raters.items() if row["disagrees"]]:
        report.notice(
            f"Agreement is below {reliability.LOW_AGREEMENT} for: {', '.join(outliers)}. "
            "Talk the task over with them, or leave their votes out with --drop-rater."
        )
    rows = [[name, row["answers"], row["share_yes"], row["agreement"]] for name, row in raters.items()]
    missing = f"agreement needs {reliability.MIN_VOTES_OF_A_KIND} pairs of each kind, with three raters each."
    report.table(["Rater", "Answers", "Share of yes", "Agreement"], rows, missing)
    return report
