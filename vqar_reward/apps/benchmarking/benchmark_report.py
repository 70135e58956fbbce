"""The page that `benchmark` writes, and the sentences that sum it up."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vqar_reward.evaluation import side_by_side
from vqar_reward.report.document import BRACKETS, Report, Term, counted

LEFT_OUT = {
    "trained_photos": "that a scorer trained on",
    "missing_photos": "with no file",
    "unreadable_photos": "that cannot be read",
}
_MISSING = "it needs captions that people rated differently."


def write_page(path: Path, results: Mapping[str, Any]) -> None:
    scorers = results["scorers"]
    report = Report("Scorers side by side", answer(results))
    for notice in notices(results):
        report.notice(notice)
    report.heading("Each set's main figure")
    report.paragraph(f"Higher is better. {BRACKETS}")
    rows = []
    for title, measure in headlines(results).items():
        rows.append([Term(title, measure["name"]), *measure["figures"].values()])
    cost = Term("Milliseconds a pair", "On a few new photos and captions from these sets, with nothing cached.")
    rows.append([cost, *(round(1000 * scorer["seconds_a_pair"]) for scorer in scorers.values())])
    report.table(["Set", *scorers], rows, _MISSING)

    for set_results in results["sets"].values():
        report.heading(set_results["title"])
        report.paragraph(f"{set_results['about']} {size(set_results)}")
        if measures := list(set_results["measures"].values()):
            table = {Term(measure["name"], measure["meaning"]): cells(measure) for measure in measures}
            side_by_side.add_table(report, table, _MISSING)

    report.heading("The scorers")
    for name, scorer in scorers.items():
        report.paragraph(f"{name} is {scorer['description']}.")
    report.write(path)


def answer(results: Mapping[str, Any]) -> Iterator[str]:
    """How each scorer stands against the last, which is the baseline; and on a user's own set, against each other."""
    *others, baseline = results["scorers"]
    main_measures = headlines(results)
    yield f"This compares {counted(len(others) + 1, 'scorer')} on {counted(len(main_measures), 'set')}."
    for name in others:
        gaps = [measure["differences"][name][baseline] for measure in main_measures.values()]
        ahead = sum(gap.low > 0 for gap in gaps)
        behind = sum(gap.high < 0 for gap in gaps)
        yield f"Against {baseline}, {name} is clearly ahead on {ahead or 'none'} and behind on {behind or 'none'}."
    if others:
        gaps = [measure["differences"][others[0]][baseline] for measure in main_measures.values()]
        if small_sets := sum(not gap.has_bounds for gap in gaps):
            yield f"There is too little to tell on {counted(small_sets, 'set')}."
    for name in results["own_sets"]:
        if measure := main_measures.get(name):
            figure_name = f"main figure on {name}, {measure['name']},"
            yield from side_by_side.verdicts(figure_name, measure["figures"], measure["differences"])


def notices(results: Mapping[str, Any]) -> Iterator[str]:
    """The sets that were looked for, and have no figures."""
    if absent := [f"{name} at {place}" for name, place in results["absent_sets"].items()]:
        yield f"These sets were not found in the data folder: {', '.join(absent)}."
    if empty := [name for name, set_results in results["sets"].items() if not set_results["rows"]]:
        yield f"These sets have no photo to measure on: {', '.join(empty)}."


def headlines(results: Mapping[str, Any]) -> dict[str, Any]:
    """The first measure of each set that has any, by the set's title."""
    return {
        set_results["title"]: next(iter(set_results["measures"].values()))
        for set_results in results["sets"].values()
        if set_results["measures"]
    }


def size(set_results: Mapping[str, Any]) -> str:
    rows = counted(set_results["rows"], "row")
    photos = counted(set_results["photos"], "photo")
    sentences = [f"The figures rest on {rows} about {photos}."]
    for key, why in LEFT_OUT.items():
        if set_results[key]:
            sentences.append(f"They leave out {counted(set_results[key], 'photo')} {why}.")
    return " ".join(sentences)


def cells(measure: Mapping[str, Any]) -> dict[str, Any]:
    """Each scorer's figure, and then each difference."""
    return side_by_side.cells(measure["figures"], measure["differences"])
