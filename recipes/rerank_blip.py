"""Caption a folder of photos: generate beams, and keep the one that the VQAR reward likes best.

python recipes/rerank_blip.py --dataset_name photos/ --output captions.csv
"""

from dataclasses import dataclass
from pathlib import Path

from tqdm.auto import tqdm

from vqar_reward import VQARReward
from vqar_reward.data.writing import batched, check_output, write_rows
from vqar_reward.errors import as_program
from vqar_reward.reranking import LIKELIHOOD_WEIGHT
from vqar_trainers import load_photo_set
from vqar_trainers.arguments import parse
from vqar_trainers.inputs import load_finished_captioner
from vqar_trainers.ppo import DEFAULT_CAPTIONER
from vqar_trainers.trainer import option

BATCH = 64


@dataclass
class Arguments:
    dataset_name: str
    output: str
    model_name_or_path: str = option(DEFAULT_CAPTIONER, "A captioner or a LoRA adapter.")
    reward_name_or_path: str | None = option(None, "By default the packaged reward.")
    num_candidates: int = option(8, "Beams for each photo.")
    likelihood_weight: float = option(LIKELIHOOD_WEIGHT, "The weight of the captioner's own log-probability.")
    threshold: float | None = option(None, "Leave a photo's caption empty if no beam scores this much.")
    prompt: str | None = option(None, "A text prefix for BLIP, or the user's message for a chat model.")


@as_program()
def main() -> None:
    (args,) = parse([Arguments], None)
    check_output(Path(args.output))
    photos = [example.photo for example in load_photo_set(args.dataset_name)]
    for photo in photos:
        photo.check()
    reward = VQARReward.from_pretrained(args.reward_name_or_path)
    captioner, processor = load_finished_captioner(args.model_name_or_path, reward.device)

    settings = {name: getattr(args, name) for name in ("num_candidates", "likelihood_weight", "threshold", "prompt")}
    rows = [
        {"image": str(Path(photo.name).absolute()), **choice}
        for batch in batched(tqdm(photos, desc="Captioning"), BATCH)
        for photo, choice in zip(batch, reward.best_captions(captioner, processor, batch, **settings), strict=True)
    ]
    write_rows(Path(args.output), lambda: rows, rows[0])


if __name__ == "__main__":
    main()
