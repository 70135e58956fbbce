"""Choose the rows that are fair to every scorer, score them, and compare."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from vqar_reward.apps.benchmarking import cost
from vqar_reward.apps.benchmarking.benchmark_report import LEFT_OUT, write_page
from vqar_reward.apps.benchmarking.public_sets import SETS
from vqar_reward.apps.benchmarking.rated_sets import RatedSet, read_own_set
from vqar_reward.apps.benchmarking.trials import Trial
from vqar_reward.data.images import Photo
from vqar_reward.data.sources import SourceLike
from vqar_reward.data.splits import photo_position
from vqar_reward.errors import InputError
from vqar_reward.evaluation.side_by_side import trained_photos
from vqar_reward.files import reserve_results, whole_folder
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats.intervals import compare_all

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3  # The second added `absent_sets` and `unreadable_photos`, and the third `own_sets`.


class Selection(NamedTuple):
    rows: pd.DataFrame
    left_out: dict[str, int]  # photos, by the keys of `LEFT_OUT`


def benchmark(
    scorers: Mapping[str, Scorer],
    data: str | Path | None = None,
    output: str | Path | None = None,
    *,
    ratings: SourceLike | Sequence[SourceLike] = (),
    sets: Collection[str] = (),
    photos: int | None = None,
) -> dict[str, Any]:
    """Measure scorers side by side on public sets and your own ratings, on photos that none of them trained on.

    Args:
        scorers: Each under the name that it has in the results.
        data: The folder that holds the public sets.
        output: A folder for `metrics.json`, which holds the returned figures, and `report.html`.
        ratings: Your own ratings or choices, in one file or several. Each is a set, under its file's name.
        sets: The names of the public sets to use. By default all that are there.
        photos: The most photos of each set, chosen by a hash of their names.
    """
    if not scorers or not all(isinstance(scorer, Scorer) for scorer in scorers.values()):
        raise InputError("Pass one or more scorers by name, such as {'fast': load_reward('fast')}.")
    if photos is not None and photos < 1:
        raise InputError(f"photos must be 1 or more, got {photos}.")
    files = [ratings] if isinstance(ratings, SourceLike) else list(ratings)
    check_inputs(data, files, sets, output)
    own_sets = {str(file): read_own_set(file) for file in files}
    rated_sets = dict(own_sets)
    if data is not None:
        for name, rows in read_sets(Path(data), sets).items():
            rated_sets[name] = RatedSet(SETS[name].title, SETS[name].about, SETS[name].protocol, rows)
    trained_on = trained_photos(scorers.values())
    selections = {name: _select(rated.rows, trained_on, photos) for name, rated in rated_sets.items()}
    usable = {name: selection.rows for name, selection in selections.items() if len(selection.rows)}
    if not usable:
        raise InputError(
            f"Every photo of {' and '.join(rated_sets)} is missing, unreadable or one that a scorer trained on. "
            "Check where the photos are, or add others."
        )

    results_by_set = {name: _measure(rated_sets[name], selection, scorers) for name, selection in selections.items()}
    sample = _sample(usable)
    looked_for = () if data is None else sets or SETS
    results = {
        "format_version": FORMAT_VERSION,
        "versions": versions(),
        "scorers": {
            name: {"description": scorer.description, "seconds_a_pair": cost.seconds_a_pair(scorer, sample)}
            for name, scorer in scorers.items()
        },
        "sets": results_by_set,
        "own_sets": list(own_sets),
        "absent_sets": {name: SETS[name].usual_place for name in looked_for if name not in results_by_set},
    }
    if output is not None:
        with whole_folder(Path(output), "metrics.json") as draft:
            (draft / "metrics.json").write_text(to_json(results, indent=2))
            write_page(draft / "report.html", results)
    return results


def check_inputs(
    data: str | Path | None, ratings: Sequence[SourceLike], sets: Collection[str], output: str | Path | None
) -> None:
    """Fail on a missing set or an output that is taken. It needs no scorer, so it can come before they load."""
    if data is not None:
        find_sets(Path(data), sets)
    elif sets or not ratings:
        raise InputError("Pass the folder that holds the public sets, or your own --ratings with no --set.")
    for file in ratings:
        if not Path(file).exists():
            raise InputError(f"There are no ratings at {file}. Check the path.")
    if output is not None:
        reserve_results(Path(output), ["report.html"], ratings, "metrics.json", "sets")


def find_sets(data: Path, names: Collection[str]) -> dict[str, tuple[Path, Path]]:
    """The file and the photos' folder of each of the named sets, or with no names, of each that is there."""
    if unknown := [name for name in names if name not in SETS]:
        raise InputError(f"There is no set '{unknown[0]}'. The sets are {', '.join(SETS)}.")
    wanted = [name for name in SETS if not names or name in names]
    paths_by_set = {name: paths for name in wanted if (paths := SETS[name].find(data))}
    absent = [name for name in wanted if name not in paths_by_set]
    if names and absent:
        raise InputError(f"{data} lacks these sets: {_with_places(absent)}. Put them there.")
    if not paths_by_set:
        raise InputError(f"{data} holds none of the sets. Pass the folder that holds any of {_with_places(wanted)}.")
    return paths_by_set


def read_sets(data: Path, names: Collection[str]) -> dict[str, pd.DataFrame]:
    """All are read before any is scored, so that a bad file stops the run at once."""
    return {name: SETS[name].read(*paths) for name, paths in find_sets(data, names).items()}


def _with_places(names: Collection[str]) -> str:
    return ", ".join(f"{name} at {SETS[name].usual_place}" for name in names)


def _select(rows: pd.DataFrame, trained_on: set[str], max_photos: int | None) -> Selection:
    kept: list[str] = []
    left_out = dict.fromkeys(LEFT_OUT, 0)
    for path in sorted(rows.image.unique(), key=photo_position):
        try:
            if not Path(path).is_file():
                left_out["missing_photos"] += 1
            elif Photo(path).key in trained_on:
                left_out["trained_photos"] += 1
            elif len(kept) != max_photos:
                Photo(path).open()  # A file that is cut short fails only when it is decoded.
                kept.append(path)
        except InputError as error:
            logger.warning("Left out: %s", error)
            left_out["unreadable_photos"] += 1
    return Selection(rows[rows.image.isin(kept)], left_out)


def _measure(rated_set: RatedSet, selection: Selection, scorers: Mapping[str, Scorer]) -> dict[str, Any]:
    rows = selection.rows
    about = {
        "title": rated_set.title,
        "about": rated_set.about + _labellers(rows),
        "rows": len(rows),
        "photos": rows.image.nunique(),
        **selection.left_out,
    }
    if rows.empty:
        return about | {"measures": {}}
    logger.info("%s: scoring %d rows about %d photos.", rated_set.title, len(rows), about["photos"])
    trials_by_scorer = [list(rated_set.protocol(scorer, rows)) for scorer in scorers.values()]
    measures = {}
    for trials in zip(*trials_by_scorer, strict=True):  # one measure's, from each scorer
        measures[trials[0].key] = _figures(dict(zip(scorers, trials, strict=True)))
    return about | {"measures": measures}


def _figures(trials: Mapping[str, Trial]) -> dict[str, Any]:
    first = next(iter(trials.values()))
    values = {name: trial.values for name, trial in trials.items()}
    figures, differences = compare_all(first.statistic, values, first.targets, first.photos)
    return {"name": first.term.name, "meaning": first.term.meaning, "figures": figures, "differences": differences}


def _labellers(rows: pd.DataFrame) -> str:
    labellers = {caption.labeller for caption in rows.get("labelled", ())}
    if "model" not in labellers:
        return ""
    return " They are model-labelled." if len(labellers) == 1 else " Some are model-labelled."


def _sample(tables: Mapping[str, pd.DataFrame]) -> dict[str, list[str]]:
    """A few photos from each set in turn, each with its first captions."""
    by_set = []
    for rows in tables.values():
        column = "caption" if "caption" in rows else "better"
        by_set.append(rows.groupby("image", sort=False)[column])
    # A set that has run out of photos gives None for its turn.
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_set)))
    return {path: texts.unique()[: cost.CAPTIONS].tolist() for path, texts in islice(in_turn, cost.PHOTOS)}
