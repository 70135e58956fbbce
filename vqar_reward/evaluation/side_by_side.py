"""Several rewards on the same photos: the paired difference of every two, and how it is shown."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from vqar_reward.claims.verdicts import SUPPORTED
from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.evaluation import claim_accuracy
from vqar_reward.files import whole_folder
from vqar_reward.report.document import BRACKETS, Report, Term, counted, show
from vqar_reward.report.results import to_json
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats import metrics
from vqar_reward.stats.intervals import Interval, compare, compare_means

Scored = TypeVar("Scored")
Measure = TypeVar("Measure", bound=Term | str)
Sections = dict[str, dict[str, dict[str, Interval]]]  # by section, then by measure, then as `compare` gives them
Differences = Mapping[str, Mapping[str, Interval]]  # of one measure: each reward's, minus each that comes after it

_CLAIM_MEASURES = {
    "auc": "AUC",
    "bias": "Bias",
    "false_marked": "False claims marked",
    "true_marked": "True claims marked",
}


def trained_photos(rewards: Iterable[Scorer]) -> set[str]:
    return {key for reward in rewards for key in reward.calibration.trained_photos}


def paired_differences(
    scored: Mapping[str, Scored], measure: Callable[[dict[str, Scored]], Sections]
) -> dict[str, dict[str, Differences]]:
    """By section, and then by measure."""
    by_section: dict[str, Any] = {}
    for first, second in combinations(scored, 2):
        for section, measures in measure({"first": scored[first], "second": scored[second]}).items():
            for key, figures in measures.items():
                differences = by_section.setdefault(section, {}).setdefault(key, {})
                differences.setdefault(first, {})[second] = figures["difference"]
    return by_section


def cells(figures: Mapping[str, Interval], differences: Differences) -> dict[str, Interval]:
    """Each reward's figure, and then each difference."""
    return {**figures, **{f"{first} minus {second}": gap for first, second, gap in _gaps(differences)}}


def add_table(report: Report, table: Mapping[Measure, Mapping[str, Interval]], missing: str) -> None:
    """A row of `cells` for each measure. `missing` says why a figure can be absent."""
    columns = next(iter(table.values()))
    report.table(["Measure", *columns], [[measure, *row.values()] for measure, row in table.items()], missing)


def verdicts(figure_name: str, figures: Mapping[str, Interval], differences: Differences) -> Iterator[str]:
    """Of a figure that should be high."""
    listed = ", and ".join(f"{show(figure)} for {name}" for name, figure in figures.items())
    yield f"The {figure_name} is {listed}."
    for first, second, gap in _gaps(differences):
        if gap.has_bounds:
            how = gap.verdict("better than", "worse than", "not clearly better or worse than")
            yield f"{first} is {how} {second}: the paired difference is {show(gap)}."
        else:
            yield f"There is too little to compare {first} with {second}."


def evaluate_verifiers(rewards: Mapping[str, Scorer], captions: Sequence[LabelledCaption], output: Path) -> dict:
    """As `evaluate_claims` for the first reward, with each one's results in `models`, and their `differences`."""
    captions = claim_accuracy.unseen_by(captions, trained_photos(rewards.values()))
    models = {name: claim_accuracy.evaluate_claims(reward, captions) for name, reward in rewards.items()}
    tables = {name: claim_accuracy.judged_claims(reward, captions) for name, reward in rewards.items()}
    results = next(iter(models.values())) | {"models": models, "differences": paired_differences(tables, _by_source)}
    with whole_folder(output, "metrics.json") as draft:
        (draft / "metrics.json").write_text(to_json(results, indent=2))
        _claims_report(results).write(draft / "report.html")
    return results


def claims_answer(results: Mapping[str, Any]) -> Iterator[str]:
    claim_count = results["by_source"][claim_accuracy.ALL]["claims"]
    size = f"{counted(claim_count, 'claim')} about {counted(results['photos'], 'photo')}"
    yield f"This compares {len(results['models'])} rewards on {size}."
    aucs = _figures(results, claim_accuracy.ALL, "auc")
    yield from verdicts("AUC", aucs, results["differences"][claim_accuracy.ALL]["auc"])
    if "model" in results["labellers"]:
        yield f"{'The' if len(results['labellers']) == 1 else 'Some of the'} claims are model-labelled."


def _gaps(differences: Differences) -> list[tuple[str, str, Interval]]:
    return [(first, second, gap) for first, gaps in differences.items() for second, gap in gaps.items()]


def _by_source(tables: dict[str, pd.DataFrame]) -> Sections:
    sections = {claim_accuracy.ALL: _on_claims(tables)}
    sources = next(iter(tables.values())).source
    if sources.nunique() > 1:
        for source in sorted(sources.unique()):
            sections[source] = _on_claims({name: table[sources == source] for name, table in tables.items()})
    return sections


def _on_claims(tables: Mapping[str, pd.DataFrame]) -> dict[str, dict[str, Interval]]:
    labels = next(iter(tables.values()))
    true = labels.true.to_numpy()
    photos = labels.key.to_numpy()
    scores = {name: table.score.to_numpy() for name, table in tables.items()}

    def marked(rows: Any) -> dict[str, Interval]:
        return compare_means({name: values[rows] < SUPPORTED for name, values in scores.items()}, photos[rows])

    return {
        "auc": compare(metrics.auc, scores, true.astype(float), photos),
        "bias": compare_means({name: values - true for name, values in scores.items()}, photos),
        "false_marked": marked(~true),
        "true_marked": marked(true),
    }


def _figures(results: Mapping[str, Any], source: str, measure: str) -> dict[str, Interval]:
    return {name: model["by_source"][source][measure] for name, model in results["models"].items()}


def _claims_report(results: Mapping[str, Any]) -> Report:
    report = Report("The rewards against labelled claims", claims_answer(results))
    report.paragraph(
        "AUC is how often a true claim scores above a false one. Bias is the mean score minus the share of claims "
        f"that are true, and a claim is marked if it scores under {SUPPORTED}. {BRACKETS}"
    )
    for source, differences in results["differences"].items():
        report.heading("All claims" if source == claim_accuracy.ALL else f"Claims by {source or 'no named source'}")
        table = {name: cells(_figures(results, source, key), differences[key]) for key, name in _CLAIM_MEASURES.items()}
        add_table(report, table, "it needs true and false claims.")
    for name, model in results["models"].items():
        report.paragraph(f"{name} is {model['model']}.")
    return report
