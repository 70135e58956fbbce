"""Write a captioner's captions for a set of photos to a table of `image` and `caption`.

    python recipes/sample_blip.py --model_name_or_path runs/gamed --dataset_name data/flickr8k --output exploits.jsonl

Captions from a captioner that was tuned to game a reward are hard negatives for `vqar-reward train --exploits`.
"""

from dataclasses import dataclass

from transformers import set_seed

from vqar_reward.captioning.loading import DEFAULT_CAPTIONER
from vqar_reward.errors import as_program
from vqar_trainers.core.trainer_config import option
from vqar_trainers.runs.arguments import parse
from vqar_trainers.runs.caption_table import CaptionArguments, CaptionTable, sampling


@dataclass
class Arguments(CaptionArguments):
    dataset_name: str
    output: str
    model_name_or_path: str = option(DEFAULT_CAPTIONER, "A captioner or a LoRA adapter.")
    photos: int = option(1000, "Caption this many photos, from the start of the set.")
    temperature: float = option(0.7, "0 decodes greedily.")
    feature_cache: str | None = option(
        None, "Accepted for older commands. Each photo is encoded once, so it is not needed."
    )
    seed: int = 0


@as_program()
def main() -> None:
    (args,) = parse([Arguments], None)
    table = CaptionTable(args.dataset_name, args.output, [], limit=args.photos)
    set_seed(args.seed)
    written = table.captions(args.model_name_or_path, {"sampled": sampling(args.temperature)}, **args.generate_options)
    table.write([(photo.name, {"caption": caption}) for photo, caption, _ in written])


if __name__ == "__main__":
    main()
