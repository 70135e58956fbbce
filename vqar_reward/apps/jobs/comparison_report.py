"""The page that `compare` writes, and its findings in plain words."""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from vqar_reward.captioning.reward_parts import UNKNOWN, reward_parts
from vqar_reward.evaluation import counting
from vqar_reward.evaluation.annotations import TERMS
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
_JUDGES = "Qwen/Qwen3-VL-8B-Instruct", "OpenGVLab/InternVL3-8B-hf"  # The second is for a captioner tuned on the first.
_FLATTERED = {
    "yes": "{} was tuned on this reward, or on one with a model in common",
    "perhaps": "{} was tuned or reranked on a reward that it does not fully record, and that may be this one",
}


class Rerun(NamedTuple):
    """What further commands on the same captions are made of."""

    captions: str  # the files, with the flags that read them, as a shell takes them
    output: Path
    model: str | None


def answer(results: Results) -> Iterator[str]:
    """Who is best, and who wins against the first captioner, by people and by the reward."""
    figures = results["captioners"]
    photos = results["photos"]
    short = _short_names(figures)
    first, *others = figures
    if photos < MIN_PHOTOS:
        means = ", ".join(f"{figures[name]['score'].value:.2f} for {short[name]}" for name in figures)
        yield f"With {counted(photos, 'photo')}, there are too few to tell which is better: that needs {MIN_PHOTOS}."
        yield f"On these, the mean score is {means}."
    elif len(others) > 1:
        yield from _best(results, short)
    if results["people"]:
        yield from (_people_compared(figures[name], results["people"], short[name], short[first]) for name in others)
    for name in _flattered(results):
        cause = _FLATTERED[results["origins"][name]["flattered"]].format(short[name])
        yield f"{cause}, so the reward cannot show that it is better."
    for name in others:
        if "true_claims" in figures[name]:
            yield from _claims_compared(results, name, first, short)
        if figures[name]["difference"].has_bounds:
            yield _scores_compared(results, name, first, short)
        if "chair_i" in figures[name]:
            yield from _objects_compared(figures[name], figures[first], short[name])
    yield from _broken_captions(figures, short)
    yield from _left_out(results, short)
    yield from _not_known(results, short)


def next_steps(results: Results, rerun: Rerun) -> Iterator[tuple[str, list[str]]]:
    """Each way to a verdict, with its commands, if the reward cannot give one and people have not."""
    _, *others = results["captioners"].values()
    people_have_told = results["people"] and all(figures["human_win_rate"].has_bounds for figures in others)
    if people_have_told or not _flattered(results):
        return
    tuned_on = {part for origin in results["origins"].values() for part in origin["reward_parts"]}
    judge = next((name for name in _JUDGES if tuned_on.isdisjoint(reward_parts(name))), "ANOTHER_CHAT_MODEL")
    by_judge, choices, by_people = (
        shlex.quote(str(rerun.output / name)) for name in ("by-judge", "choices.sqlite", "by-people")
    )
    compare = f"vqar-reward compare {rerun.captions}"
    same_reward = f" --model {shlex.quote(rerun.model)}" if rerun.model else ""
    yield (
        "For a verdict, ask a judge that took no part in the tuning. Any chat model that sees photos will do:",
        [f"{compare} --model {judge} --output {by_judge}"],
    )
    yield (
        "Or have people choose between the captions, and then count their choices:",
        [
            f"vqar-reward rate {rerun.captions} --task pairs --output {choices}",
            f"{compare} --ratings {choices}{same_reward} --output {by_people}",
        ],
    )


def comparison_report(
    results: Results, tables: Mapping[str, pd.DataFrame], by_photo: pd.DataFrame, notices: Sequence[str], rerun: Rerun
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
    report.paragraph(BRACKETS)
    for advice, commands in next_steps(results, rerun):
        report.paragraph(advice)
        for command in commands:
            report.notice(command)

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
    for name, decoding in results["decoding"].items():
        prompt = f"the prompt {decoding['prompt']!r}" if decoding["prompt"] else "no prompt of its own"
        report.paragraph(f"{short[name]} was given {prompt}, and up to {decoding['max_new_tokens']} tokens.")
    report.paragraph(f"The reward is {results['model']}.")
    return report


def _flattered(results: Results) -> list[str]:
    return [name for name, origin in results["origins"].items() if origin["flattered"] != "no"]


def _best(results: Results, short: Mapping[str, str]) -> Iterator[str]:
    for judge, best in results["best"].items():
        if best is None:
            continue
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


def _scores_compared(results: Results, name: str, rival: str, short: Mapping[str, str]) -> str:
    figures = results["captioners"]
    lead = figures[name]["difference"]
    photos = counted(results["photos"], "photo")
    if lead.verdict(name, rival, "") in _flattered(results):
        means = " and ".join(f"{figures[side]['score'].value:.2f} for {short[side]}" for side in (name, rival))
        return f"On {photos}, the reward's mean score is {means}, which is no verdict."
    verdict = _verdict(lead, short[name], short[rival])
    return f"By the reward's score, {verdict} on {photos}: the lead of {short[name]} is {show(lead)}."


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
    if {name, rival}.intersection(_flattered(results)):
        yield f"The reward's own counts of {unit} follow, and tuning can fool those too."
    for kind in ("true", "false"):
        key = f"{kind}_{unit}"
        change = figures[name][f"{key}_difference"]
        count = figures[name][key].value
        rival_count = figures[rival][key].value
        behind = results["captions"][name if count < rival_count else rival]
        could_catch_up = behind["unchecked_claims"] / behind["counted"] > abs(count - rival_count)
        favoured = change.verdict(name, rival, "") if kind == "true" else change.verdict(rival, name, "")
        if change.has_bounds and not could_catch_up and favoured not in _flattered(results):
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


def _broken_captions(figures: Mapping[str, Figures], short: Mapping[str, str]) -> Iterator[str]:
    for key, fault in {"loops": "repeat themselves in a loop", "cut_off": "are cut off"}.items():
        shares = {name: captioner_figures[key].value for name, captioner_figures in figures.items()}
        if any(shares.values()):
            listed = ", and ".join(f"{share:.1%} for {short[name]}" for name, share in shares.items())
            yield f"The share of captions that {fault} is {listed}."


def _left_out(results: Results, short: Mapping[str, str]) -> Iterator[str]:
    if trained := results["trained_photos"]:
        yield f"This leaves out {counted(trained, 'photo')} that a captioner trained on."
    if lacking := results["left_out_photos"]:
        yield f"This leaves out {counted(lacking, 'photo')} for which some captioner has no scored caption."
    for name, sizes in results["captions"].items():
        if captions := counting.left_out(sizes["blank"], sizes["unchecked"]):
            yield f"The figures of {short[name]} leave out {captions}."


def _not_known(results: Results, short: Mapping[str, str]) -> Iterator[str]:
    origins = results["origins"]
    for name, origin in origins.items():
        if not origin["has_all_photos"]:
            yield f"{short[name]} has no full record of the photos that it trained on, so some may be among these."
        if UNKNOWN in origin["reward_parts"] and origin["flattered"] == "no":
            yield f"{short[name]} has no full record of its rewards. If this judge was one, its word does not count."
    if unstated := [short[name] for name, origin in origins.items() if not origin["is_stated"]]:
        yield (
            f"Nothing says what wrote {' or '.join(unstated)}. "
            "If it was tuned on this reward or on these photos, the figures flatter it."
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
    """Without the folders that they share. A Hub id stays as it is."""
    paths = {name: Path(name).absolute() for name in names if Path(name).exists()}
    if len(paths) < len(names):
        return {name: name for name in names}
    shared = os.path.commonpath([path.parent for path in paths.values()])
    return {name: str(path.relative_to(shared)) for name, path in paths.items()}
