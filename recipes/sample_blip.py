"""Write a captioner's captions for a set of photos to a table of `image` and `caption`.

    python recipes/sample_blip.py --model_name_or_path runs/gamed --dataset_name data/flickr8k --output exploits.jsonl

Captions from a captioner that was tuned to game a reward are hard negatives for `vqar-reward train --exploits`.
"""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from tqdm.auto import trange

from vqar_reward.data.writing import check_output, write_rows
from vqar_reward.errors import as_program
from vqar_reward.model.encoders import choose_device, fast_dtype
from vqar_trainers import load_photo_set
from vqar_trainers.arguments import parse
from vqar_trainers.captioners import adapt
from vqar_trainers.inputs import load_finished_captioner
from vqar_trainers.trainer import option

BATCH = 16


@dataclass
class Arguments:
    model_name_or_path: str
    dataset_name: str
    output: str
    photos: int = option(1000, "Caption this many photos, from the start of the set.")
    temperature: float = option(0.7, "0 decodes greedily.")
    feature_cache: str | None = option(None, "A folder that keeps the vision encoder's outputs between runs.")
    seed: int = 0


@as_program()
def main() -> None:
    (args,) = parse([Arguments], None)
    check_output(Path(args.output))
    photos = [example.photo for example in islice(load_photo_set(args.dataset_name), args.photos)]
    device = choose_device(None)
    captioner = adapt(*load_finished_captioner(args.model_name_or_path, device), feature_cache=args.feature_cache)
    generator = torch.Generator(device).manual_seed(args.seed)

    captions = []
    with torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16):
        for start in trange(0, len(photos), BATCH, desc="Sampling"):
            batch = photos[start : start + BATCH]
            captions += captioner.sample(batch, temperature=args.temperature, generator=generator).texts
    rows = [{"image": str(Path(p.name).absolute()), "caption": c} for p, c in zip(photos, captions, strict=True)]
    write_rows(Path(args.output), lambda: rows, rows[0])


if __name__ == "__main__":
    main()
