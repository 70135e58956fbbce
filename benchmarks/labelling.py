"""Blind labels of captions, by a person or a large vision model that looks at each photo.

    python benchmarks/labelling.py sheets runs/sheets a.jsonl b.jsonl --images data/coco/val2017
    python benchmarks/labelling.py collect runs/sheets labels.jsonl

The input has `image`, `caption` and `source`. Each folder in runs/sheets gets some photos and a `sheet.txt`, in which
every photo's captions are shuffled and unnamed. The labeller follows labels/README.md, and writes `answers.txt` there.
"""

import argparse
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vqar_reward.claims.splitting import Claim, split_claims
from vqar_reward.data.images import Photo
from vqar_reward.data.labelled_claims import LABELS
from vqar_reward.data.splits import split_of
from vqar_reward.runtime import batched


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
                key[f"{sheet}/{photo}.{number}"] = {
                    "image": name,
                    "caption": caption,
                    "sources": sources[name][caption],
                }
                for index, claim in enumerate(split_claims(caption)):
                    lines.append(f"{photo}.{number}.{index} {claim.text}")
                lines.append("")
        (sheet_folder / "sheet.txt").write_text("\n".join(lines))
    (folder / "key.json").write_text(json.dumps(key))


def collect(folder: Path, output: Path) -> None:
    answers = {}
    for path in folder.glob("*/answers.txt"):
        for line in path.read_text().splitlines():
            number, *cells = (cell.strip() for cell in line.split("|"))
            answers[f"{path.parent.name}/{number}"] = cells
    key = json.loads((folder / "key.json").read_text())
    rows = []
    for name, shown in key.items():
        numbered = enumerate(split_claims(shown["caption"]))
        claims = [labelled(claim, answers[f"{name}.{index}"]) for index, claim in numbered]
        figures = dict(zip(("details", "grade"), map(int, answers[name]), strict=True)) if name in answers else {}
        for source in shown["sources"]:
            about = {"image": shown["image"], "split": split_of(shown["image"]), "source": source}
            rows.append(about | {"caption": shown["caption"], "claims": claims} | figures)
    rows += padded(folder, key)
    rows.sort(key=lambda row: (row["image"], row["source"]))
    output.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows))


def padded(folder: Path, key: dict) -> Iterator[dict]:
    """Captions with a sentence of the labeller's added. Their own claims are labelled in their own rows."""
    for path in sorted(folder.glob("*/padding*.txt")):
        for line in filter(str.strip, path.read_text().splitlines()):
            name, label, added, *fault = (cell.strip() for cell in line.split("|"))
            caption_number = ".".join(name.split(".")[:2])
            shown = key[f"{path.parent.name}/{caption_number}"]
            caption = f"{shown['caption']} {added}"
            claims = [labelled(claim, ["unsure"]) for claim in split_claims(shown["caption"])]
            claims.append(labelled(Claim(added, len(caption) - len(added), len(caption)), [label, *fault]))
            about = {"image": shown["image"], "split": split_of(shown["image"]), "source": "padded"}
            yield about | {"caption": caption, "claims": claims}


def labelled(claim: Claim, answer: list[str]) -> dict:
    label, *fault = answer
    if label not in LABELS:
        raise SystemExit(f"'{claim.text}' has the label {label!r}. Use one of {', '.join(LABELS)}.")
    entry = {"start": claim.start, "end": claim.end, "label": label}
    if label != "false":
        return entry
    kind, phrase = fault
    match = re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", claim.text, re.IGNORECASE)
    if match is None:
        raise SystemExit(f"'{phrase}' is not in '{claim.text}'. Copy the false words exactly.")
    return entry | {"kind": kind, "phrase": [claim.start + edge for edge in match.span()]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["sheets", "collect"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--photos", type=int, default=30, help="On each sheet.")
    args = parser.parse_args()
    if args.step == "sheets":
        write_sheets(args.folder, args.tables, args.images, args.photos)
    else:
        collect(args.folder, args.tables[0])


if __name__ == "__main__":
    main()
