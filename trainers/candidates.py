"""Write greedy, beam and sampled captions for people to rate. `python -m vqar_trainers.candidates` runs this."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tqdm.auto import tqdm
from transformers import set_seed

from vqar_reward.captioning.loading import DEFAULT_CAPTIONER
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, as_program
from vqar_reward.runtime import choose_device
from vqar_reward.text.words import normalise
from vqar_trainers.core.trainer_config import option
from vqar_trainers.runs.arguments import parse
from vqar_trainers.runs.caption_table import CaptionArguments, CaptionTable, sampling
from vqar_trainers.runs.people import PersonDetector

logger = logging.getLogger("vqar_trainers.candidates")

BEAMS = 5  # searched for the "beam" caption, of which only the best is kept


@dataclass
class Arguments(CaptionArguments):
    dataset_name: str = field(metadata={"help": "A folder of photos, a COCO JSON file or a table."})
    output: str = field(metadata={"help": "A .csv, .tsv, .jsonl or .parquet file."})
    model_name_or_path: list[str] = field(
        default_factory=lambda: [DEFAULT_CAPTIONER], metadata={"help": "One or more captioners or LoRA adapters."}
    )
    images: str | None = option(None, "The folder that photo names in a COCO file or a table are relative to.")
    num_samples: int = option(1, "Sampled captions for each photo and captioner.")
    temperature: float = option(0.7, "For the sampled captions.")
    no_people: bool = option(False, "Leave out photos in which a detector finds a person. It misses some.")
    batch_size: int = option(8, "Photos captioned at once.")
    seed: int = 0


@as_program()
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse([Arguments], argv)
    if args.num_samples < 0 or args.batch_size < 1 or args.temperature <= 0:
        raise InputError("--num_samples must be 0 or more, and --batch_size and --temperature above 0.")
    table = CaptionTable(args.dataset_name, args.output, ["source"], args.images)
    if not all(Path(photo.name).is_file() for photo in table.photos):
        raise InputError(f"The photos of {args.dataset_name} are not files, which rating needs. Save them first.")
    if args.no_people:
        table.photos = _without_people(table.photos)

    set_seed(args.seed)
    decodings: dict[str, dict] = {"greedy": {}, "beam": {"num_beams": BEAMS}}
    if args.num_samples:
        decodings["sampled"] = sampling(args.temperature, args.num_samples)
    sources: dict[tuple[str, str], list[str]] = defaultdict(list)
    as_written: dict[tuple[str, str], str] = {}  # Of captions that differ only in case or spacing, the first.
    for name in args.model_name_or_path:
        written = table.captions(name, decodings, args.batch_size, **args.generate_options)
        for photo, caption, decoding in written:
            key = photo.name, normalise(caption)
            as_written.setdefault(key, caption)
            sources[key].append(f"{name}: {decoding}")
    rows = [
        (image, {"caption": as_written[image, caption], "source": "; ".join(dict.fromkeys(names))})
        for (image, caption), names in sorted(sources.items())
        if caption
    ]
    table.write(rows)
    logger.info("Wrote %d distinct captions of %d photos to %s", len(rows), len(table.photos), args.output)


def _without_people(photos: list[Photo]) -> list[Photo]:
    shows_person = PersonDetector(choose_device(None))
    kept = [photo for photo in tqdm(photos, desc="Looking for people") if not shows_person(photo)]
    if not kept:
        raise InputError(f"All {len(photos)} photos show people. Add others, or leave out --no_people.")
    logger.info(
        "Left out %d photos with people. The detector misses some, so look over the rest.", len(photos) - len(kept)
    )
    return kept


if __name__ == "__main__":
    main()
