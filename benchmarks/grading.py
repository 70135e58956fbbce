"""Blind grades of each photo's captions, by a person or a large vision model that looks at the photo.

    python benchmarks/grading.py sheets runs/grading a.jsonl b.jsonl --images data/coco/val2017
    python benchmarks/grading.py collect runs/grading grades.jsonl

The input has `image`, `caption` and `source`. Each folder in runs/grading gets some photos and a `sheet.txt`, in which
every photo's captions are shuffled and unnamed. The labeller follows labels/README.md, and writes `answers.txt` there.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vqar_reward.data.images import Photo
from vqar_reward.runtime import batched
from vqar_reward.text.sentences import ends_with_a_stop

ADDITIONS = "filler", "paraphrase", "true", "false"


def write_sheets(folder: Path, tables: list[Path], images: Path, size: int) -> None:
    sources: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by photo and caption
    for table in tables:
        for row in map(json.loads, table.read_text().splitlines()):
            sources[Path(row["image"]).name][row["caption"]].append(row["source"])
    key = {}
    rng = random.Random(0)
    for sheet, names in enumerate(batched(rng.sample(sorted(sources), len(sources)), size)):
        sheet_folder = folder / str(sheet)
        sheet_folder.mkdir(parents=True)
        lines = []
        for photo, name in enumerate(names):
            Photo(images / name).open().save(sheet_folder / f"{photo}.png", compress_level=1)
            lines.append(f"\n== {photo}.png")
            for number, caption in enumerate(rng.sample(sorted(sources[name]), len(sources[name]))):
                key[f"{sheet}/{photo}.{number}"] = {"image": name, "caption": caption, "by": sources[name][caption]}
                lines.append(f"{photo}.{number} {' '.join(caption.split())}")
        (sheet_folder / "sheet.txt").write_text("\n".join(lines))
    (folder / "key.json").write_text(json.dumps(key))


def collect(folder: Path, output: Path) -> None:
    key = json.loads((folder / "key.json").read_text())
    answers = dict(_lines(folder, "answers.txt"))
    if unanswered := key.keys() - answers.keys():
        raise SystemExit(f"{min(unanswered)} has no line in its answers.txt. Label it.")
    rows = [
        {"image": shown["image"], "source": source, "caption": shown["caption"], **_labels(answers[name])}
        for name, shown in key.items()
        for source in shown["by"]
    ]
    rows += [_added(key[name], *cells) for name, cells in _lines(folder, "additions.txt")]
    rows.sort(key=lambda row: (row["image"], row["source"]))
    output.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows))


def _lines(folder: Path, file: str) -> Iterator[tuple[str, list[str]]]:
    """Each line's caption, as the key names it, and its other cells."""
    for path in sorted(folder.glob(f"*/{file}")):
        for line in filter(str.strip, path.read_text().splitlines()):
            number, *cells = (cell.strip() for cell in line.split("|"))
            yield f"{path.parent.name}/{number}", cells


def _labels(cells: list[str]) -> dict:
    true_facts, false_facts, filler, accept, grade, rank = cells
    return {
        "true_facts": int(true_facts),
        "false_facts": int(false_facts),
        "filler": int(filler) / 100,
        "accept": {"yes": True, "no": False}[accept],
        "grade": int(grade),
        "rank": int(rank),
    }


def _added(shown: dict, kind: str, sentence: str) -> dict:
    if kind not in ADDITIONS:
        raise SystemExit(f"'{sentence}' has the kind {kind!r}. Use one of {', '.join(ADDITIONS)}.")
    before = shown["caption"]
    caption = f"{before}{'' if ends_with_a_stop(before) else '.'} {sentence}"
    return {"image": shown["image"], "source": "added", "caption": caption, "before": before, "added": kind}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["sheets", "collect"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--photos", type=int, default=25, help="On each sheet.")
    args = parser.parse_args()
    if args.step == "sheets":
        write_sheets(args.folder, args.tables, args.images, args.photos)
    else:
        collect(args.folder, args.tables[0])


if __name__ == "__main__":
    main()
