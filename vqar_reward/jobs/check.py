"""How much a set of captions makes up: by a verifier's count of claims, and by witnesses that it has no part in."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vqar_reward.data.claims import Labelled, LabelledCaption, claims_row
from vqar_reward.data.images import Photo
from vqar_reward.data.writing import write_rows
from vqar_reward.errors import InputError
from vqar_reward.evaluation import counting
from vqar_reward.evaluation.counting import Checked
from vqar_reward.evaluation.witnesses import TERMS, Witnesses
from vqar_reward.files import whole_folder
from vqar_reward.report.document import BRACKETS, Card, Report, Term, counted, marked, show
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.base import Scorer
from vqar_reward.stats.intervals import ratio_interval
from vqar_reward.text.chair import Objects
from vqar_reward.text.verdicts import labels_of

FORMAT_VERSION = 2  # It added facts and filler.
CAPTIONS, CLAIMS = "captions.jsonl", "claims.jsonl"
_GALLERY_PHOTOS = 12
_UNCORRECTED = {
    "uncorrected_true_claims": Term("True claims, uncorrected", "By the verifier alone."),
    "uncorrected_false_claims": Term("False claims, uncorrected", "By the verifier alone."),
}


@dataclass
class Check:
    """A photo may have several captions. Without a `verifier`, it need not be on this machine."""

    photos: Sequence[Photo]
    captions: Sequence[str]
    witnesses: Witnesses
    verifier: Scorer | None = None
    labels: Sequence[LabelledCaption] = ()  # of a random part of the claims

    def write(self, output: Path, with_captions: bool = False) -> dict[str, Any]:
        """Write `metrics.json`, which holds the returned figures, `report.html`, and with a verifier `claims.jsonl`."""
        checked = counting.check_claims(self.verifier, self.photos, self.captions) if self.verifier else []
        results = self._results(checked)
        with whole_folder(output, "metrics.json") as draft:
            (draft / "metrics.json").write_text(to_json(results, indent=2))
            self._report(results, checked).write(draft / "report.html")
            if checked:
                write_rows(draft / CLAIMS, lambda: (_as_row(one) for one in checked if not one.error), {})
            if with_captions:
                rows = [
                    {"image": _name(p), "caption": text} for p, text in zip(self.photos, self.captions, strict=True)
                ]
                write_rows(draft / CAPTIONS, lambda: rows, {})
        return results

    def _results(self, checked: list[Checked]) -> dict[str, Any]:
        names = [photo.name for photo in self.photos]
        counts = (counting.claim_counts(checked) if checked else {}) | self.witnesses.measure(names, self.captions)
        intervals = {name: ratio_interval(rows, names) for name, rows in counts.items()}
        about: dict[str, Any] = {"format_version": FORMAT_VERSION, "captions": len(names), "photos": len(set(names))}
        if self.verifier:
            about |= {"model": self.verifier.description, "unchecked": sum(bool(one.error) for one in checked)}
        if self.labels:
            corrected, about["labelled_claims"] = counting.corrected_counts(checked, self.labels)
            about["labellers"] = sorted({caption.labeller for caption in self.labels})
            intervals |= corrected | {f"uncorrected_{name}": intervals[name] for name in corrected}
        values = {name: interval.value for name, interval in intervals.items()}
        return about | values | {"intervals": intervals, "versions": versions()}

    def _report(self, results: dict[str, Any], checked: list[Checked]) -> Report:
        report = Report("What the captions make up", answer(results))
        for notice in self.witnesses.notices:
            report.notice(notice)
        if failed := next((one for one in checked if one.error), None):
            report.notice(f"The first caption that could not be checked: {failed.error}")
        if cards := list(_most_false(checked)):
            report.heading("The captions with the most false claims")
            report.paragraph("The verifier doubts the marked words most. It errs too, so look at the photo.")
            report.gallery(cards)
        report.heading("In figures")
        terms = counting.TERMS | TERMS | _UNCORRECTED
        rows = [[terms[name], interval] for name, interval in results["intervals"].items()]
        report.table(["", "Figure"], rows, "CHAIR-i and recall need an object to count, and CIDEr needs two photos.")
        report.paragraph(BRACKETS)
        if found := self.witnesses.objects([photo.name for photo in self.photos], self.captions):
            self._absent_objects(report, found)
        if self.verifier:
            report.paragraph(f"The verifier is {self.verifier.description}.")
        return report

    def _absent_objects(self, report: Report, found: list[Objects]) -> None:
        report.heading("Objects that people did not find")
        report.paragraph(
            "CHAIR knows only the labelled kinds of object, and no colour, count or action. People's labels also miss "
            "small objects, so some of its faults are none."
        )
        faulty = sorted((at for at, one in enumerate(found) if one.absent), key=lambda at: -len(found[at].absent))
        cards: list[Card] = []
        for at in faulty:
            if len(cards) < _GALLERY_PHOTOS and _can_be_shown(self.photos[at]):
                label = f"Not found: {', '.join(dict.fromkeys(mention.category for mention in found[at].absent))}"
                spans = [(mention.start, mention.end) for mention in found[at].absent]
                cards.append(Card(self.photos[at], [(label, marked(self.captions[at], spans))]))
        if cards:
            report.gallery(cards)
        else:
            report.paragraph("Their photos were not found. See --images." if faulty else "No caption names one.")


def answer(results: dict[str, Any]) -> Iterator[str]:
    size = f"{counted(results['captions'], 'caption')} of {counted(results['photos'], 'photo')}"
    if "true_facts" in results:
        true, false = (show(results["intervals"][name], 2) for name in ("true_facts", "false_facts"))
        yield f"By the reward's estimate, a caption tells {true} true facts and {false} false ones."
        yield f"About {results['filler']:.0%} of its words are filler."
    if "true_claims" in results:
        true, false = (show(results["intervals"][name], 2) for name in ("true_claims", "false_claims"))
        yield f"A caption makes {true} true claims and {false} false ones, on average over {size}."
        yield _how_counted(results)
        if unchecked := results["unchecked"]:
            yield f"That leaves out {counted(unchecked, 'caption')} that could not be checked."
    elif "chair_s" in results:
        yield f"There are {size}."
    else:
        yield f"Nothing here shows what the {size} make up: that needs --claims, or the photos' objects as --instances."
    length = f"{results['words']:.1f} words"
    if "chair_s" in results:
        yield f"By people's labels, {results['chair_s']:.1%} name an object that is not in the photo."
    if math.isfinite(results.get("object_recall", math.nan)):
        yield f"They name {results['object_recall']:.0%} of the photos' objects, in {length} on average."
    else:
        yield f"They have {length} on average."
    if math.isfinite(results.get("cider", math.nan)):
        yield f"Their CIDEr is {results['cider']:.2f}."


def _how_counted(results: dict[str, Any]) -> str:
    if "labelled_claims" not in results:
        return "That is a verifier's count, and the brackets do not cover its errors."
    labelled = "claims labelled by people" if results["labellers"] == ["people"] else "model-labelled claims"
    return f"That is a verifier's count, corrected by {results['labelled_claims']:,} {labelled}."


def _most_false(checked: Sequence[Checked]) -> Iterator[Card]:
    def false(one: Checked) -> list:
        return [
            verdict for verdict, label in zip(one.verdicts, labels_of(one.verdicts), strict=True) if label == "false"
        ]

    worst = sorted(filter(false, checked), key=lambda one: -sum(1 - verdict.score for verdict in false(one)))
    for one in worst[:_GALLERY_PHOTOS]:
        label = f"{len(false(one))} of {counted(len(one.verdicts), 'claim')} doubted"
        yield Card(one.photo, [(label, marked(one.caption, [verdict.phrase for verdict in false(one)]))])


def _as_row(one: Checked) -> dict[str, Any]:
    claims = [
        Labelled(verdict.claim, label, (verdict.phrase,) if label == "false" and verdict.doubts else ())
        for verdict, label in zip(one.verdicts, labels_of(one.verdicts), strict=True)
    ]
    row = claims_row(_name(one.photo), one.caption, claims, "model")
    for cell, verdict in zip(row["claims"], one.verdicts, strict=True):
        cell["score"] = round(verdict.score, 4)
    return row


def _name(photo: Photo) -> str:
    return str(Path(photo.name).absolute()) if Path(photo.name).is_file() else photo.name


def _can_be_shown(photo: Photo) -> bool:
    try:
        photo.open()
    except InputError:
        return False
    return True
