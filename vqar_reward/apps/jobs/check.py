"""How much a set of captions makes up: by a verifier's count of claims, and by figures that it has no part in."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from vqar_reward.apps.jobs.photo_files import file_of
from vqar_reward.captioning.greedy import Captioned
from vqar_reward.claims.splitting import is_blank
from vqar_reward.claims.verdicts import labels_of
from vqar_reward.data.images import Photo
from vqar_reward.data.labelled_claims import Labelled, LabelledCaption, claims_row
from vqar_reward.data.writing import write_rows
from vqar_reward.errors import InputError
from vqar_reward.evaluation import counting
from vqar_reward.evaluation.annotations import TERMS, Annotations
from vqar_reward.evaluation.counting import Checked, Unchecked
from vqar_reward.files import whole_folder
from vqar_reward.report.document import BRACKETS, Card, Report, Term, counted, marked, show
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.claim_verifier import ClaimVerifier
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats.intervals import ratio_interval
from vqar_reward.text.chair import Objects

FORMAT_VERSION = 3  # Its figures and its `captions` leave out blank and unchecked captions.
CAPTIONS = "captions.jsonl"
CLAIMS = "claims.jsonl"
_ANSWERS = ".answers"  # an endpoint's, while the job is unfinished
_GALLERY_PHOTOS = 12
_SHOWN_FAILURES = 50
_UNCORRECTED = {
    "uncorrected_true_claims": Term("True claims, uncorrected", "By the verifier alone."),
    "uncorrected_false_claims": Term("False claims, uncorrected", "By the verifier alone."),
}


@dataclass
class Check:
    """A photo may have several captions. Without a `verifier`, it need not be on this machine."""

    source: str  # of the captions, or of the photos that were `captioned`
    photos: Sequence[Photo]
    captions: Sequence[str]
    annotations: Annotations
    verifier: Scorer | None = None
    labels: Sequence[LabelledCaption] = ()  # of a random part of the claims
    captioned: Captioned | None = None
    missing: int = 0  # rows with no text, which are not among `captions`
    unread: Sequence[Unchecked] = ()  # nor are rows that could not be read, such as a shard's damaged samples

    def write(self, output: Path) -> dict[str, Any]:
        """Write `metrics.json`, which holds the returned figures, `report.html`, and with a verifier `claims.jsonl`."""
        with ExitStack() as stack:
            if isinstance(self.verifier, ClaimVerifier):
                stack.enter_context(self.verifier.resumable(output / _ANSWERS))
            checked, unchecked = self._checked()
            results = self._results(checked, unchecked)
            with whole_folder(output, "metrics.json") as draft:
                (draft / "metrics.json").write_text(to_json(results, indent=2))
                self._report(results, checked, unchecked).write(draft / "report.html")
                if self.verifier:
                    write_rows(draft / CLAIMS, lambda: (_as_row(item, output) for item in checked), {})
                if self.captioned:
                    pairs = zip(self.photos, self.captioned.rows, strict=True)
                    rows = [{"image": file_of(photo, output), **row} for photo, row in pairs]
                    write_rows(draft / CAPTIONS, lambda: rows, {})
        return results

    def _checked(self) -> tuple[list[Checked], list[Unchecked]]:
        """The captions that every figure is about, and those that failed. A blank one is neither."""
        is_written = [not is_blank(caption) for caption in self.captions]
        photos = list(compress(self.photos, is_written))
        captions = list(compress(self.captions, is_written))
        if not captions:
            raise InputError(f"Every caption of {self.source} is blank. Check the caption's column, or the captioner.")
        if not self.verifier:
            without_verdicts = [Checked(photo, caption, []) for photo, caption in zip(photos, captions, strict=True)]
            return without_verdicts, list(self.unread)
        outcomes = counting.check_claims(self.verifier, photos, captions)
        checked = [outcome for outcome in outcomes if isinstance(outcome, Checked)]
        unchecked = list(self.unread)
        unchecked += [outcome for outcome in outcomes if isinstance(outcome, Unchecked)]
        counting.require_countable(checked, unchecked, self.source)
        return checked, unchecked

    def _results(self, checked: list[Checked], unchecked: list[Unchecked]) -> dict[str, Any]:
        names = [item.photo.name for item in checked]
        counts = counting.claim_counts(checked) if self.verifier else {}
        counts |= self.annotations.measure(names, [item.caption for item in checked])
        intervals = {name: ratio_interval(rows, names) for name, rows in counts.items()}
        about: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "source": self.source,
            "captioner": self.captioned.captioner if self.captioned else None,
            "captions": len(names),
            "photos": len(set(names)),
            "blank": self.missing + sum(map(is_blank, self.captions)),
            "unchecked": len(unchecked),
        }
        if self.verifier:
            about |= {"model": self.verifier.description, "verifier_errors": counting.recorded_errors(self.verifier)}
        if self.labels:
            corrected, about["labelled_claims"] = counting.corrected_counts(checked, self.labels)
            about["labellers"] = sorted({caption.labeller for caption in self.labels})
            uncorrected = {f"uncorrected_{name}": intervals[name] for name in corrected}
            intervals |= corrected | uncorrected
        values = {name: interval.value for name, interval in intervals.items()}
        return about | values | {"intervals": intervals, "versions": versions()}

    def _report(self, results: dict[str, Any], checked: list[Checked], unchecked: list[Unchecked]) -> Report:
        report = Report("What the captions make up", answer(results))
        for notice in self.annotations.notices:
            report.notice(notice)
        if cards := list(_most_false(checked)):
            report.heading("The captions with the most false claims")
            report.paragraph("The verifier doubts the marked words most. It errs too, so look at the photo.")
            report.gallery(cards)
        report.heading("In figures")
        terms = counting.TERMS | TERMS | _UNCORRECTED
        rows = [[terms[name], interval] for name, interval in results["intervals"].items()]
        report.table(["", "Figure"], rows, "CHAIR-i and recall need an object to count, and CIDEr needs two photos.")
        report.paragraph(BRACKETS)
        names = [item.photo.name for item in checked]
        captions = [item.caption for item in checked]
        if objects_by_caption := self.annotations.objects(names, captions):
            _add_absent_objects(report, checked, objects_by_caption)
        if unchecked:
            which = "Captions" if len(unchecked) <= _SHOWN_FAILURES else f"The first {_SHOWN_FAILURES} captions"
            report.heading(f"{which} that could not be checked")
            causes = [[Term(Path(failure.where).name, failure.error)] for failure in unchecked[:_SHOWN_FAILURES]]
            report.table(["Photo, and the cause"], causes)
        if self.verifier:
            report.paragraph(f"The verifier is {self.verifier.description}.")
        return report


def answer(results: dict[str, Any]) -> Iterator[str]:
    source = Path(results["source"]).name or results["source"]
    origin = f"that {results['captioner']} wrote for {source}" if results["captioner"] else f"in {source}"
    size = f"{counted(results['captions'], 'caption')} of {counted(results['photos'], 'photo')}"
    if "true_claims" in results:
        yield f"The verifier doubts a claim in {results['doubted']:.0%} of the captions {origin}."
        yield from _counts(results, size)
        yield _how_often_it_errs(results["verifier_errors"])
    else:
        yield f"This is about the captions {origin}: {size}."
        if "chair_s" not in results:
            yield "Nothing here shows what they make up: that needs --claims, or the photos' objects as --instances."
    if "chair_s" in results:
        yield f"By people's labels, {results['chair_s']:.1%} of the captions name an object that is not in the photo."
    length = f"{results['words']:.1f} words"
    if math.isfinite(results.get("object_recall", math.nan)):
        yield f"They name {results['object_recall']:.0%} of the photos' objects, in {length} on average."
    else:
        yield f"The captions have {length} on average."
    if math.isfinite(results.get("cider", math.nan)):
        yield f"Their CIDEr is {results['cider']:.2f}."
    if left_out := counting.left_out(results["blank"], results["unchecked"]):
        yield f"Every figure leaves out {left_out}."


def _counts(results: dict[str, Any], size: str) -> Iterator[str]:
    intervals = results["intervals"]
    if "true_facts" in results:
        true, false = show(intervals["true_facts"], 2), show(intervals["false_facts"], 2)
        yield f"By the reward's estimate, a caption tells {true} true facts and {false} false ones."
        yield f"About {results['filler']:.0%} of its words are filler."
    true, false = show(intervals["true_claims"], 2), show(intervals["false_claims"], 2)
    yield f"A caption makes {true} true claims and {false} false ones, on average over {size}."
    if "labelled_claims" in results:
        yield f"That is a verifier's count, corrected by {_labelled(results['labelled_claims'], results['labellers'])}."
    else:
        yield "That is a verifier's count, and the brackets do not cover its errors."


def _how_often_it_errs(errors: dict[str, Any] | None) -> str:
    if errors is None:
        return "How often this verifier errs is not known: `evaluate --claims` measures that."
    return (
        f"In its own test, on {_labelled(errors['claims'], errors['labellers'])}, the verifier missed "
        f"{errors['false_missed']:.0%} of the false claims and doubted {errors['true_doubted']:.0%} of the true ones."
    )


def _labelled(claims: int, labellers: list[str]) -> str:
    kind = "claims labelled by people" if labellers == ["people"] else "model-labelled claims"
    return f"{claims:,} {kind}"


def _most_false(checked: Sequence[Checked]) -> Iterator[Card]:
    def false_claims(item: Checked) -> float:
        return sum(1 - verdict.score for verdict in item.doubted)

    faulty = [item for item in checked if false_claims(item)]
    for item in sorted(faulty, key=false_claims, reverse=True)[:_GALLERY_PHOTOS]:
        label = f"{len(item.doubted)} of {counted(len(item.verdicts), 'claim')} doubted"
        yield Card(item.photo, [(label, marked(item.caption, item.doubted_phrases))])


def _add_absent_objects(report: Report, checked: list[Checked], objects_by_caption: list[Objects]) -> None:
    report.heading("Objects that people did not find")
    report.paragraph(
        "CHAIR knows only the labelled kinds of object, and no colour, count or action. People's labels also miss "
        "small objects, so some of its faults are none."
    )
    faulty = []
    for item, objects in zip(checked, objects_by_caption, strict=True):
        if objects.absent:
            faulty.append((item, objects.absent))
    cards: list[Card] = []
    for item, absent in sorted(faulty, key=lambda pair: -len(pair[1])):
        if len(cards) < _GALLERY_PHOTOS and _can_be_shown(item.photo):
            categories = dict.fromkeys(mention.category for mention in absent)
            label = f"Not found: {', '.join(categories)}"
            spans = [(mention.start, mention.end) for mention in absent]
            cards.append(Card(item.photo, [(label, marked(item.caption, spans))]))
    if cards:
        report.gallery(cards)
    else:
        report.paragraph("Their photos were not found. See --images." if faulty else "No caption names one.")


def _as_row(item: Checked, output: Path) -> dict[str, Any]:
    claims = []
    for verdict, label in zip(item.verdicts, labels_of(item.verdicts), strict=True):
        false_phrases = counting.phrases_of(verdict) if label == "false" and verdict.doubts else ()
        claims.append(Labelled(verdict.claim, label, false_phrases))
    row = claims_row(file_of(item.photo, output), item.caption, claims, "model")
    for cell, verdict in zip(row["claims"], item.verdicts, strict=True):
        cell["score"] = round(verdict.score, 4)
    return row


def _can_be_shown(photo: Photo) -> bool:
    try:
        photo.open()
    except InputError:
        return False
    return True
