"""A run's `metrics.jsonl` and `samples.jsonl`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vqar_reward.data.images import Photo
from vqar_reward.report.results import to_json


class RunLog:
    """Starts from the trainer's state, so a resumed run forgets whatever was logged after its checkpoint."""

    def __init__(self, folder: Path, state: Any) -> None:
        self.folder = folder
        self.metrics: list[dict[str, Any]] = []  # one for each step
        self._metrics_file = folder / "metrics.jsonl"
        self._samples_file = folder / "samples.jsonl"
        self._last_line_offset = 0
        folder.mkdir(parents=True, exist_ok=True)
        self._metrics_file.write_bytes(b"")
        for entry in state.log_history:
            self.add_metrics(entry)
        kept = [row for row in self.samples() if row["step"] <= state.global_step] if state.global_step else []
        self._samples_file.write_text("".join(map(to_json, kept)))

    def add_metrics(self, entry: dict[str, Any]) -> None:
        """Entries of one step are merged into one line."""
        if not self.metrics or self.metrics[-1]["step"] != entry["step"]:
            self.metrics.append({"step": entry["step"]})
            self._last_line_offset = self._metrics_file.stat().st_size
        self.metrics[-1].update(entry)
        with self._metrics_file.open("r+b") as file:
            file.seek(self._last_line_offset)
            file.write(to_json(self.metrics[-1]).encode())
            file.truncate()

    def add_samples(
        self, step: int, photos: Sequence[Photo], columns: Mapping[str, Sequence[Any]], **marks: bool
    ) -> None:
        """`columns` have a cell for each photo, and `marks` go in every row."""
        with self._samples_file.open("a") as file:
            for row, photo in enumerate(photos):
                image = str(Path(photo.name).absolute()) if Path(photo.name).is_file() else photo.name
                cells = {name: column[row] for name, column in columns.items()}
                file.write(to_json({"step": step, "image": image} | cells | marks))

    def samples(self) -> list[dict[str, Any]]:
        text = self._samples_file.read_text() if self._samples_file.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]  # A killed run can leave half a last line.
