"""The one way that an HTML report is drawn: a single file that needs no network."""

import base64
import io
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from vqar_reward.data.images import Photo
from vqar_reward.files import holds, whole_file
from vqar_reward.report.results import versions
from vqar_reward.stats.intervals import Interval

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("vqar_reward.report", "."), autoescape=True, trim_blocks=True
)


@dataclass
class Card:
    """A photo with labelled lines of text."""

    photo: Photo
    lines: Sequence[tuple[str, str]]


class Report:
    """Blocks are shown in the order in which they are added. All text is escaped."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._blocks: list[dict[str, Any]] = []

    def heading(self, text: str) -> None:
        self._blocks.append({"kind": "heading", "text": text})

    def paragraph(self, text: str) -> None:
        self._blocks.append({"kind": "paragraph", "text": text})

    def notice(self, text: str) -> None:
        self._blocks.append({"kind": "notice", "text": text})

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        self._blocks.append({"kind": "table", "header": header, "rows": [[show(cell) for cell in row] for row in rows]})

    def figure(self, figure: Figure, description: str) -> None:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg")
        self._blocks.append({"kind": "figure", "source": _data_url("svg+xml", buffer), "text": description})

    def gallery(self, cards: Iterable[Card]) -> None:
        shown = [
            {"source": _thumbnail(card.photo), "name": Path(card.photo.name).name, "lines": card.lines}
            for card in cards
        ]
        self._blocks.append({"kind": "gallery", "cards": shown})

    def write(self, path: Path) -> None:
        page = _TEMPLATES.get_template("report.html").render(
            title=self._title, blocks=self._blocks, versions=versions()
        )
        with whole_file(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")


def is_report(path: Path) -> bool:
    return holds(path, "<footer>vqar-reward ")


def show(value: Any, digits: int = 3) -> str:
    """A table cell: a rounded number, an interval in brackets, and "not available" for NaN."""
    if isinstance(value, Interval):
        middle, low, high = (show(number, digits) for number in value)
        return f"{middle} [{low}, {high}]" if math.isfinite(value.value) and math.isfinite(value.low) else middle
    if isinstance(value, float):
        return f"{value:.{digits}f}" if math.isfinite(value) else "not available"
    return f"{value:,}" if isinstance(value, int) else str(value)


def marked(text: str, words: Collection[str]) -> Markup:
    """`text`, escaped, with any of the lower-case `words` highlighted."""
    pieces = re.split(r"([\W_]+)", text)
    return Markup().join(Markup("<mark>{}</mark>").format(p) if p.lower() in words else escape(p) for p in pieces)


def _thumbnail(photo: Photo) -> str:
    picture, buffer = photo.open(), io.BytesIO()
    picture.thumbnail((320, 320))
    picture.save(buffer, "JPEG", quality=80)
    return _data_url("jpeg", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
