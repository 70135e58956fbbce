"""How much a set of captions makes up, by witnesses that no reward takes part in."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_reward.evaluation.witnesses import TERMS, Witnesses
from vqar_reward.files import whole_folder
from vqar_reward.report.document import BRACKETS, Card, Report, counted, marked
from vqar_reward.report.results import to_json, versions
from vqar_reward.stats.intervals import ratio_interval
from vqar_reward.text.chair import Objects

FORMAT_VERSION = 1
_GALLERY_PHOTOS = 12


def check(photos: Sequence[Photo], captions: Sequence[str], witnesses: Witnesses, output: Path) -> dict[str, Any]:
    """Write `metrics.json` and `report.html`. A photo may have several captions, and need not be on this machine."""
    names = [photo.name for photo in photos]
    intervals = {name: ratio_interval(counts, names) for name, counts in witnesses.measure(names, captions).items()}
    results = {"format_version": FORMAT_VERSION, "captions": len(captions), "photos": len(set(names))}
    results |= {name: interval.value for name, interval in intervals.items()}
    results |= {"intervals": intervals, "versions": versions()}

    report = Report("What the captions make up", answer(results))
    for notice in witnesses.notices:
        report.notice(notice)
    rows = [[TERMS[name], interval] for name, interval in intervals.items()]
    report.table(["", "Figure"], rows, "CHAIR-i and recall need an object to count, and CIDEr needs two photos.")
    report.paragraph(BRACKETS)
    if found := witnesses.objects(names, captions):
        report.paragraph(
            "CHAIR knows only the labelled kinds of object, and no colour, count or action. People's labels also miss "
            "small objects, so some of its faults are none."
        )
        _worst_captions(report, photos, captions, found)
    with whole_folder(output, "metrics.json") as draft:
        (draft / "metrics.json").write_text(to_json(results, indent=2))
        report.write(draft / "report.html")
    return results


def answer(results: dict[str, Any]) -> Iterator[str]:
    size = f"{counted(results['captions'], 'caption')} of {counted(results['photos'], 'photo')}"
    if "chair_s" in results:
        yield f"Of {size}, {results['chair_s']:.1%} name an object that people did not find in the photo."
        recall = (
            f"name {results['object_recall']:.0%} of the photos' objects, in"
            if results["object_recall"] >= 0
            else "have"
        )
        yield f"They {recall} {results['words']:.1f} words on average."
    else:
        yield f"The {size} have {results['words']:.1f} words on average."
        yield "Nothing here shows what they make up: that needs the photos' objects, as --instances."
    if results.get("cider", -1) >= 0:
        yield f"Their CIDEr is {results['cider']:.2f}."


def _worst_captions(report: Report, photos: Sequence[Photo], captions: Sequence[str], found: list[Objects]) -> None:
    faulty = sorted((at for at, one in enumerate(found) if one.absent), key=lambda at: -len(found[at].absent))
    cards: list[Card] = []
    for at in faulty:
        if len(cards) < _GALLERY_PHOTOS and _can_be_shown(photos[at]):
            absent = found[at].absent
            label = f"Not found: {', '.join(dict.fromkeys(mention.category for mention in absent))}"
            cards.append(Card(photos[at], [(label, marked(captions[at], [(m.start, m.end) for m in absent]))]))
    if cards:
        report.heading("The captions with the most absent objects")
        report.gallery(cards)
    elif faulty:
        report.paragraph("The faulty captions are not shown, because their photos were not found. See --images.")


def _can_be_shown(photo: Photo) -> bool:
    try:
        photo.open()
    except InputError:
        return False
    return True
