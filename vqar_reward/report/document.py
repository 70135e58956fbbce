"""The one way that an HTML report is drawn: a single file that needs no network."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from vqar_reward.data.images import Photo
from vqar_reward.files import whole_file
from vqar_reward.report.results import versions
from vqar_reward.stats.intervals import MIN_PHOTOS, Interval

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("vqar_reward.report", "."), autoescape=True, trim_blocks=True
)


NOT_AVAILABLE = "not available"
_TOO_FEW = "[too few to tell]"
_TOO_FEW_NOTE = f"Too few to tell: an interval needs {MIN_PHOTOS} photos or more."
_PHOTO_SIDE = 800  # pixels, which is the width of an enlarged photo
BRACKETS = "Brackets hold a 95% interval, which shows how far a figure could move with other photos like these."


class Term(NamedTuple):
    name: str
    meaning: str


@dataclass
class Card:
    """A photo with labelled lines of text."""

    photo: Photo
    lines: Sequence[tuple[str, str]]


class Chart(NamedTuple):
    figure: Figure
    title: str
    note: str = ""  # how to read it


class Report:
    """It opens with its `answer`, and then shows blocks in the order in which they are added. All text is escaped."""

    def __init__(self, title: str, answer: Iterable[str]) -> None:
        self._title = title
        self._answer = " ".join(answer)
        self._blocks: list[dict[str, Any]] = []

    def heading(self, text: str) -> None:
        self._blocks.append({"kind": "heading", "text": text})

    def paragraph(self, text: str) -> None:
        self._blocks.append({"kind": "paragraph", "text": text})

    def notice(self, text: str) -> None:
        self._blocks.append({"kind": "notice", "text": text})

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]], missing: str = "") -> None:
        """A row's first cell may be a `Term`. `missing` says why a figure can be absent, and is shown if one is."""
        shown = [[cell if isinstance(cell, Term) else show(cell) for cell in row] for row in rows]
        cells = [cell for row in shown for cell in row if isinstance(cell, str)]
        notes = []
        if missing and NOT_AVAILABLE in cells:
            notes.append(f"Not available: {missing}")
        if any(cell.endswith(_TOO_FEW) for cell in cells):
            notes.append(_TOO_FEW_NOTE)
        self._blocks.append({"kind": "table", "header": header, "rows": shown, "notes": notes})

    def charts(self, *charts: Chart) -> None:
        """Side by side where there is room, and on a phone one under another."""
        self._blocks.append({"kind": "charts", "charts": [(_drawn(figure), *texts) for figure, *texts in charts]})

    def gallery(self, cards: Iterable[Card]) -> None:
        shown = [
            {"source": _thumbnail(card.photo), "name": Path(card.photo.name).name, "lines": card.lines}
            for card in cards
        ]
        self._blocks.append({"kind": "gallery", "cards": shown})

    def write(self, path: Path) -> None:
        page = _TEMPLATES.get_template("report.html").render(
            title=self._title, answer=self._answer, blocks=self._blocks, versions=versions()
        )
        with whole_file(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")


def show(value: Any, digits: int = 3) -> str:
    """A table cell: a rounded number, an interval in brackets, and "not available" for NaN."""
    if isinstance(value, Interval):
        middle, low, high = (show(number, digits) for number in value)
        bounds = f"[{low}, {high}]" if value.has_bounds else _TOO_FEW
        return f"{middle} {bounds}" if math.isfinite(value.value) else middle
    if isinstance(value, float):
        return f"{value:.{digits}f}" if math.isfinite(value) else NOT_AVAILABLE
    return f"{value:,}" if isinstance(value, int) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def marked(text: str, spans: Iterable[tuple[int, int]]) -> Markup:
    """`text`, escaped, with each of the ordered `spans` highlighted."""
    cuts = [0, *(edge for span in spans for edge in span), len(text)]
    pieces = []
    for index, (start, end) in enumerate(pairwise(cuts)):
        is_span = index % 2 == 1  # Plain stretches and spans alternate.
        pieces.append(Markup("<mark>{}</mark>").format(text[start:end]) if is_span else escape(text[start:end]))
    return Markup().join(pieces)


def _drawn(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", transparent=True)
    return _data_url("svg+xml", buffer)


def _thumbnail(photo: Photo) -> str:
    picture = photo.open()
    buffer = io.BytesIO()
    picture.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
    picture.save(buffer, "JPEG", quality=80)
    return _data_url("jpeg", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
