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
        means = ", ".join(f"{own['score'].value:.2f} for {short[name]}" for name, own in figures.items())
        yield f"With {counted(photos, 'photo')}, there are too few to tell which is better: that needs {MIN_PHOTOS}."
        yield f"On these, the mean score is {means}."
    elif len(others) > 1:
        yield from _best(results, short)
    for name in others:
        own = figures[name]
        names = (short[name], short[first])
        if "true_claims" in own:
            yield from _claims_compared(results, name, first, short)
        if (lead := own["difference"]).has_bounds:
            verdict = _verdict(lead, *names)
            yield f"By the reward's score, {verdict} on {photos:,} photos: the lead of {names[0]} is {show(lead)}."
        if "rated_photos" in own:
            yield _people_compared(own, results["people"], *names)
        if "chair_i" in own:
            yield from _objects_compared(own, figures[first], names[0])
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
    rows = [[term, *(own.get(key, "") for own in figures)] for key, term in _ROWS.items() if key in figures[-1]]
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
    rows = [
        [label, *(own.get(f"{key}{suffix}", "") for own in figures)]
        for key, term in (counting.TERMS | TERMS).items()
        if key in figures[0]
        for label, suffix in ((term, ""), ("Change from the first", "_difference"))
    ]
    report.table(header, rows, "there is no object to count, or only one photo.")
    report.heading("Photos on which they differ most")
    report.gallery(_cards(tables, by_photo.dropna(), short))
    report.paragraph(f"The reward is {results['model']}.")
    return report


def _best(results: Results, short: Mapping[str, str]) -> Iterator[str]:
    for judge, best in results["best"].items():
        by = "By the reward's score" if judge == "reward" else f"By people's {results['people']}"
        close = [short[name] for name, lead in best["leads"].items() if not lead.low > 0]
        if not all(lead.has_bounds for lead in best["leads"].values()):
            yield f"{by}, there are too few photos to tell which is best."
        elif close:
            yield f"{by}, {short[best['name']]} comes first, but is not clearly ahead of {' or '.join(close)}."
        else:
            yield f"{by}, {short[best['name']]} is the best: it clearly beats each of the others."


def _verdict(lead: Interval, name: str, rival: str) -> str:
    return lead.verdict(f"{name} beats {rival}", f"{rival} beats {name}", f"neither {name} nor {rival} clearly wins")


def _people_compared(own: Figures, people: str, name: str, rival: str) -> str:
    won = own["human_win_rate"]
    photos = counted(own["rated_photos"], "photo")
    if not own["rated_photos"]:
        return f"People's {people} cover no photo for both {name} and {rival}."
    if not won.has_bounds:
        return f"People's {people} cover {photos}, too few to tell: on these, {name} has a win rate of {won.value:.0%}."
    verdict = _verdict(Interval(*(bound - 0.5 for bound in won)), name, rival)
    return f"By people's {people}, {verdict}: {name} has a win rate of {won.value:.0%} on {photos}."


def _claims_compared(results: Results, name: str, rival: str, short: Mapping[str, str]) -> Iterator[str]:
    """Before the score, which a caption can raise by saying less."""
    figures = results["captioners"]
    # Facts where they are known, since a captioner can raise its true claims by cutting sentences shorter.
    verb, unit = ("tells", "facts") if "true_facts" in figures[name] else ("makes", "claims")
    for kind in ("true", "false"):
        key = f"{kind}_{unit}"
        change = figures[name][f"{key}_difference"]
        said, rivals = (figures[captioner][key].value for captioner in (name, rival))
        behind = results["captions"][name if said < rivals else rival]
        could_catch_up = behind["unchecked_claims"] / behind["counted"] > abs(said - rivals)
        if change.has_bounds and not could_catch_up:
            how = change.verdict("more", "fewer", "not clearly more or fewer")
            counts = f"{said:.2f} a caption against {rivals:.2f}"
            yield f"{short[name]} {verb} {how} {kind} {unit} than {short[rival]}: {counts}."
        else:
            yield f"{short[name]} {verb} {said:.2f} {kind} {unit} a caption, and {short[rival]} {rivals:.2f}."
        if could_catch_up:
            yield "The captions that could not be checked could reverse that order."
    if "filler" in figures[name]:
        filler, rivals = (figures[captioner]["filler"].value for captioner in (name, rival))
        yield f"Filler is {filler:.0%} of its words against {rivals:.0%}."


def _objects_compared(own: Figures, first: Figures, name: str) -> Iterator[str]:
    change = own["chair_s_difference"]
    how = change.verdict(" more often:", " less often:", " neither clearly more nor less often:")
    said = {key: (own[key].value, first[key].value) for key in ("chair_s", "object_recall", "words")}
    yield "By people's labels, {} names an absent object{} in {:.1%} of captions against {:.1%}.".format(
        name, how if change.has_bounds else "", *said["chair_s"]
    )
    yield "It names {:.0%} of the objects against {:.0%}, in {:.1f} words against {:.1f}.".format(
        *said["object_recall"], *said["words"]
    )


def _cards(tables: Mapping[str, pd.DataFrame], means: pd.DataFrame, short: Mapping[str, str]) -> Iterator[Card]:
    for photo in (means.max(axis=1) - means.min(axis=1)).nlargest(_GALLERY_PHOTOS).index:
        lines = []
        for name, table in tables.items():
            own = table[table.photo == photo]
            texts = [f"{row.record.caption} ({row.score:.2f})" for row in own.itertuples()]
            more = [f"and {len(texts) - _CARD_CAPTIONS} more"] * (len(texts) > _CARD_CAPTIONS)
            label = f"{short[name]}, mean score {means[name][photo]:.2f}"
            lines.append((label, " | ".join(texts[:_CARD_CAPTIONS] + more)))
        yield Card(own.file.iloc[0], lines)


def _short_names(names: Collection[str]) -> dict[str, str]:
    """Without the folders that they share."""
    paths = {name: Path(name).absolute() for name in names}
    shared = os.path.commonpath([path.parent for path in paths.values()])
    return {name: str(path.relative_to(shared)) for name, path in paths.items()}
