"""Write greedy, beam and sampled captions for people to rate. `python -m vqar_trainers.candidates` runs this."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tqdm.auto import tqdm
from transformers import set_seed

from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.text import normalise
from vqar_reward.data.writing import batched, check_output, write_rows
from vqar_reward.errors import InputError, as_program
from vqar_reward.model.encoders import choose_device
from vqar_reward.reranking import generate
from vqar_trainers.arguments import parse
from vqar_trainers.inputs import load_finished_captioner
from vqar_trainers.people import PersonDetector
from vqar_trainers.trainer import option

logger = logging.getLogger("vqar_trainers.candidates")

BEAMS = 5


@dataclass
class Arguments:
    dataset_name: str = field(metadata={"help": "A folder of photos, a COCO JSON file or a table."})
    model_name_or_path: list[str] = field(metadata={"help": "One or more captioners, checkpoints or LoRA adapters."})
    output: str = field(metadata={"help": "A .csv, .tsv, .jsonl or .parquet file."})
    images: str | None = option(None, "The folder that photo names in a COCO file or a table are relative to.")
    num_samples: int = option(1, "Sampled captions for each photo and captioner.")
    temperature: float = option(0.7, "For the sampled captions.")
    prompt: str | None = option(None, "A text prefix for BLIP, or the user's message for a chat model.")
    no_people: bool = option(False, "Leave out photos in which a detector finds a person. It misses some.")
    batch_size: int = option(8, "Photos captioned at once.")
    seed: int = 0


@as_program()
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse([Arguments], argv)
    if args.num_samples < 0 or args.batch_size < 1 or args.temperature <= 0:
        raise InputError("--num_samples must be 0 or more, and --batch_size and --temperature above 0.")
    check_output(Path(args.output))
    device = choose_device(None)
    photos = _photos(args, device)

    set_seed(args.seed)
    sources: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in args.model_name_or_path:
        for photo, caption, decoding in _captions(name, photos, args, device):
            sources[photo.name, normalise(caption)].append(f"{name}: {decoding}")
    rows = [
        {"image": str(Path(image).absolute()), "caption": caption, "source": "; ".join(dict.fromkeys(names))}
        for (image, caption), names in sorted(sources.items())
        if caption
    ]
    write_rows(Path(args.output), lambda: rows, dict.fromkeys(("image", "caption", "source"), ""))
    logger.info("Wrote %d distinct captions of %d photos to %s", len(rows), len(photos), args.output)


def _photos(args: Arguments, device: torch.device) -> list[Photo]:
    photos = [example.photo for example in load_photo_set(args.dataset_name, images=args.images)]
    for photo in photos:
        photo.check()
        if not Path(photo.name).is_file():
            raise InputError(f"The photos of {args.dataset_name} are not files, which rating needs. Save them first.")
    if not args.no_people:
        return photos
    shows_person = PersonDetector(device)
    kept = [photo for photo in tqdm(photos, desc="Looking for people") if not shows_person(photo)]
    if not kept:
        raise InputError(f"All {len(photos)} photos show people. Add others, or leave out --no_people.")
    logger.info(
        "Left out %d photos with people. The detector misses some, so look over the rest.", len(photos) - len(kept)
    )
    return kept


def _captions(
    name: str, photos: list[Photo], args: Arguments, device: torch.device
) -> Iterator[tuple[Photo, str, str]]:
    captioner, processor = load_finished_captioner(name, device)
    decodings: dict[str, tuple[int, dict]] = {"greedy": (1, {}), "beam": (1, {"num_beams": BEAMS})}
    if args.num_samples:
        decodings["sampled"] = args.num_samples, {"do_sample": True, "temperature": args.temperature, "top_k": 0}
    for batch in batched(tqdm(photos, desc=name), args.batch_size):
        for decoding, (count, options) in decodings.items():
            captions, _ = generate(captioner, processor, batch, count, args.prompt, **options)
            yield from ((batch[at // count], caption, decoding) for at, caption in enumerate(captions))


if __name__ == "__main__":
    main()
