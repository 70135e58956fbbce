"""The page that `benchmark` writes, and the sentences that sum it up."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vqar_reward.report.document import BRACKETS, Report, Term, counted

LEFT_OUT = {
    "trained_photos": "that a scorer trained on",
    "missing_photos": "with no file",
    "unreadable_photos": "that cannot be read",
}
_MISSING = "it needs captions that people rated differently."


def write_page(path: Path, results: Mapping[str, Any]) -> None:
    scorers = results["scorers"]
    report = Report("Caption judges side by side", answer(results))
    for notice in notices(results):
        report.notice(notice)
    report.heading("Each set's main figure")
    report.paragraph(f"Higher is better. {BRACKETS}")
    rows = [[Term(title, one["name"]), *one["figures"].values()] for title, one in headlines(results).items()]
    cost = Term("Milliseconds a pair", "On a few new photos and captions from these sets, with nothing cached.")
    rows.append([cost, *(round(1000 * scorer["seconds_a_pair"]) for scorer in scorers.values())])
    report.table(["Set", *scorers], rows, _MISSING)

    for found in results["sets"].values():
        report.heading(found["title"])
        report.paragraph(f"{found['about']} {size(found)}")
        if measures := list(found["measures"].values()):
            rows = [[Term(one["name"], one["meaning"]), *one["figures"].values()] for one in measures]
            report.table(["Measure", *scorers], rows, _MISSING)
        if measures and len(scorers) > 1:
            rows = [[one["name"], *_differences(one).values()] for one in measures]
            report.table(["Paired difference", *_differences(measures[0])], rows)

    report.heading("The scorers")
    for name, scorer in scorers.items():
        report.paragraph(f"{name} is {scorer['description']}.")
    report.write(path)


def answer(results: Mapping[str, Any]) -> Iterator[str]:
    """How each scorer stands against the last, which is the baseline."""
    *others, baseline = results["scorers"]
    main = headlines(results)
    yield f"This compares {counted(len(others) + 1, 'scorer')} on {counted(len(main), 'set')}."
    for name in others:
        gaps = [measure["differences"][name][baseline] for measure in main.values()]
        ahead = sum(gap.low > 0 for gap in gaps)
        behind = sum(gap.high < 0 for gap in gaps)
        yield f"Against {baseline}, {name} is clearly ahead on {ahead or 'none'} and behind on {behind or 'none'}."
    if others and (small := sum(not one["differences"][others[0]][baseline].has_bounds for one in main.values())):
        yield f"There is too little to tell on {counted(small, 'set')}."


def notices(results: Mapping[str, Any]) -> Iterator[str]:
    """The sets that were looked for, and have no figures."""
    if absent := [f"{name} at {place}" for name, place in results["absent_sets"].items()]:
        yield f"These sets were not found in the data folder: {', '.join(absent)}."
    if empty := [name for name, found in results["sets"].items() if not found["rows"]]:
        yield f"These sets have no photo to measure on: {', '.join(empty)}."


def headlines(results: Mapping[str, Any]) -> dict[str, Any]:
    """The first measure of each set that has any, by the set's title."""
    return {one["title"]: next(iter(one["measures"].values())) for one in results["sets"].values() if one["measures"]}


def size(found: Mapping[str, Any]) -> str:
    sentences = [f"The figures rest on {counted(found['rows'], 'row')} about {counted(found['photos'], 'photo')}."]
    for key, why in LEFT_OUT.items():
        sentences += [f"They leave out {counted(found[key], 'photo')} {why}."] * bool(found[key])
    return " ".join(sentences)


def cells(measure: Mapping[str, Any]) -> dict[str, Any]:
    """Each scorer's figure, and then each difference."""
    return measure["figures"] | _differences(measure)


def _differences(measure: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{name} minus {other}": gap for name, own in measure["differences"].items() for other, gap in own.items()}
