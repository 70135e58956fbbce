"""The page that `compare` writes, and its findings in plain words."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from vqar_reward.evaluation import counting
from vqar_reward.evaluation.witnesses import TERMS
from vqar_reward.report.document import BRACKETS, Card, Report, Term, counted, show
from vqar_reward.stats.intervals import MIN_PHOTOS, Interval

Results = Mapping[str, Any]
Figures = Mapping[str, Any]  # of one captioner

_ROWS = {
    "score": Term("Mean score", "The reward's score for a caption, from 0 to 1."),
    "difference": Term("Lead over the first", "In mean score, photo by photo."),
    "win_rate": Term("Photos won against the first", "By the reward. A tie counts half."),
    "human_win_rate": Term("Win rate by people", "Against the first. Each photo counts once, and a tie half."),
    "rated_photos": "Photos rated for both",
}
_GALLERY_PHOTOS = 12
_CARD_CAPTIONS = 5


def answer(results: Results) -> Iterator[str]:
    """Who is best, and who wins against the first captioner, by the reward and by people."""
    figures = results["captioners"]
    photos = results["photos"]
    left_out = results["left_out_photos"]
    short = _short_names(figures)
    first, *others = figures
    if photos < MIN_PHOTOS:
        means = ", ".join(f"{figures[name]['score'].value:.2f} for {short[name]}" for name in figures)
        yield f"With {counted(photos, 'photo')}, there are too few to tell which is better: that needs {MIN_PHOTOS}."
        yield f"On these, the mean score is {means}."
    elif len(others) > 1:
        yield from _best(results, short)
    for name in others:
        captioner_figures = figures[name]
        if "true_claims" in captioner_figures:
            yield from _claims_compared(results, name, first, short)
        lead = captioner_figures["difference"]
        if lead.has_bounds:
            verdict = _verdict(lead, short[name], short[first])
            yield f"By the reward's score, {verdict} on {photos:,} photos: the lead of {short[name]} is {show(lead)}."
        if "rated_photos" in captioner_figures:
            yield _people_compared(captioner_figures, results["people"], short[name], short[first])
        if "chair_i" in captioner_figures:
            yield from _objects_compared(captioner_figures, figures[first], short[name])
    if left_out:
        yield f"This leaves out {counted(left_out, 'photo')} for which some captioner has no scored caption."
    for name, sizes in results["captions"].items():
        if captions := counting.left_out(sizes["blank"], sizes["unchecked"]):
            yield f"The figures of {short[name]} leave out {captions}."


def comparison_report(
    results: Results, tables: Mapping[str, pd.DataFrame], by_photo: pd.DataFrame, notices: Sequence[str]
) -> Report:
    """`tables` have each captioner's scored captions, and `by_photo` their mean scores, in a column for each."""
    figures = list(results["captioners"].values())
    short = _short_names(tables)
    report = Report("Captioners compared", answer(results))
    header = ["", *short.values()]
    if left_out := results["left_out_photos"]:
        lacking = ", ".join(f"{short[name]} lacks {count}" for name, count in by_photo.isna().sum().items() if count)
        report.notice(
            f"{left_out} of {len(by_photo)} photos are left out, because some file has no scored caption for them: "
            f"{lacking}. A captioner that skipped its hardest photos looks better than it is."
        )

    def cells(key: str) -> list[Any]:
        return [captioner_figures.get(key, "") for captioner_figures in figures]

    rows = [[term, *cells(key)] for key, term in _ROWS.items() if key in figures[-1]]
    report.table(header, rows, "no photo has a rated caption from both.")
    report.paragraph(f"{BRACKETS} A captioner that was tuned or reranked with this reward is flattered by it.")

    report.heading("What they say, and how much of it is false")
    report.paragraph(
        "Facts, filler and claims are counted by the reward. It has no part in the other figures."
        if "true_claims" in figures[0]
        else "The reward has no part in these figures. With --model strict, it would also count true and false facts."
    )
    for notice in notices:
        report.notice(notice)
    rows = []
    for key, term in (counting.TERMS | TERMS).items():
        if key in figures[0]:
            rows.append([term, *cells(key)])
            rows.append(["Change from the first", *cells(f"{key}_difference")])
    report.table(header, rows, "there is no object to count, or only one photo.")
    report.heading("Photos on which they differ most")
    report.gallery(_cards(tables, by_photo.dropna(), short))
    report.paragraph(f"The reward is {results['model']}.")
    return report


def _best(results: Results, short: Mapping[str, str]) -> Iterator[str]:
    for judge, best in results["best"].items():
        by = "By the reward's score" if judge == "reward" else f"By people's {results['people']}"
        close_rivals = [short[name] for name, lead in best["leads"].items() if not lead.low > 0]
        if not all(lead.has_bounds for lead in best["leads"].values()):
            yield f"{by}, there are too few photos to tell which is best."
        elif close_rivals:
            yield f"{by}, {short[best['name']]} comes first, but is not clearly ahead of {' or '.join(close_rivals)}."
        else:
            yield f"{by}, {short[best['name']]} is the best: it clearly beats each of the others."


def _verdict(lead: Interval, name: str, rival: str) -> str:
    return lead.verdict(f"{name} beats {rival}", f"{rival} beats {name}", f"neither {name} nor {rival} clearly wins")


def _people_compared(figures: Figures, people: str, name: str, rival: str) -> str:
    won = figures["human_win_rate"]
    photos = counted(figures["rated_photos"], "photo")
    if not figures["rated_photos"]:
        return f"People's {people} cover no photo for both {name} and {rival}."
    if not won.has_bounds:
        return f"People's {people} cover {photos}, too few to tell: on these, {name} has a win rate of {won.value:.0%}."
    lead = Interval(won.value - 0.5, won.low - 0.5, won.high - 0.5)  # over an even split
    verdict = _verdict(lead, name, rival)
    return f"By people's {people}, {verdict}: {name} has a win rate of {won.value:.0%} on {photos}."


def _claims_compared(results: Results, name: str, rival: str, short: Mapping[str, str]) -> Iterator[str]:
    """Before the score, which a caption can raise by saying less."""
    figures = results["captioners"]
    # Facts where they are known, since a captioner can raise its true claims by cutting sentences shorter.
    verb, unit = ("tells", "facts") if "true_facts" in figures[name] else ("makes", "claims")
    for kind in ("true", "false"):
        key = f"{kind}_{unit}"
        change = figures[name][f"{key}_difference"]
        count = figures[name][key].value
        rival_count = figures[rival][key].value
        behind = results["captions"][name if count < rival_count else rival]
        could_catch_up = behind["unchecked_claims"] / behind["counted"] > abs(count - rival_count)
        if change.has_bounds and not could_catch_up:
            how = change.verdict("more", "fewer", "not clearly more or fewer")
            counts = f"{count:.2f} a caption against {rival_count:.2f}"
            yield f"{short[name]} {verb} {how} {kind} {unit} than {short[rival]}: {counts}."
        else:
            yield f"{short[name]} {verb} {count:.2f} {kind} {unit} a caption, and {short[rival]} {rival_count:.2f}."
        if could_catch_up:
            yield "The captions that could not be checked could reverse that order."
    if "filler" in figures[name]:
        filler = figures[name]["filler"].value
        rival_filler = figures[rival]["filler"].value
        yield f"Filler is {filler:.0%} of its words against {rival_filler:.0%}."


def _objects_compared(figures: Figures, first: Figures, name: str) -> Iterator[str]:
    change = figures["chair_s_difference"]
    how = ""
    if change.has_bounds:
        how = change.verdict(" more often:", " less often:", " neither clearly more nor less often:")
    yield (
        f"By people's labels, {name} names an absent object{how} "
        f"in {figures['chair_s'].value:.1%} of captions against {first['chair_s'].value:.1%}."
    )
    yield (
        f"It names {figures['object_recall'].value:.0%} of the objects against {first['object_recall'].value:.0%}, "
        f"in {figures['words'].value:.1f} words against {first['words'].value:.1f}."
    )


def _cards(tables: Mapping[str, pd.DataFrame], means: pd.DataFrame, short: Mapping[str, str]) -> Iterator[Card]:
    gaps = means.max(axis=1) - means.min(axis=1)
    for photo in gaps.nlargest(_GALLERY_PHOTOS).index:
        lines = []
        for name, table in tables.items():
            rows = table[table.photo == photo]
            texts = [f"{row.record.caption} ({row.score:.2f})" for row in rows.itertuples()]
            shown = texts[:_CARD_CAPTIONS]
            if len(texts) > _CARD_CAPTIONS:
                shown.append(f"and {len(texts) - _CARD_CAPTIONS} more")
            label = f"{short[name]}, mean score {means[name][photo]:.2f}"
            lines.append((label, " | ".join(shown)))
        yield Card(rows.file.iloc[0], lines)  # Any captioner's copy of the photo will do.


def _short_names(names: Collection[str]) -> dict[str, str]:
    """Without the folders that they share."""
    paths = {name: Path(name).absolute() for name in names}
    shared = os.path.commonpath([path.parent for path in paths.values()])
    return {name: str(path.relative_to(shared)) for name, path in paths.items()}
