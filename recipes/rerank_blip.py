"""Caption a folder of photos: generate beams, and keep the one with the highest grade.

python recipes/rerank_blip.py --dataset_name photos/ --output captions.csv
"""

from dataclasses import dataclass

from transformers import set_seed

from vqar_reward import load_reward
from vqar_reward.captioning.loading import DEFAULT_CAPTIONER
from vqar_reward.errors import as_program
from vqar_reward.scorers.claim_verifier import as_verifier
from vqar_reward.scorers.reranking import LIKELIHOOD_WEIGHT
from vqar_trainers.core.trainer_config import option
from vqar_trainers.runs.arguments import parse
from vqar_trainers.runs.caption_table import CaptionArguments, CaptionTable, sampling


@dataclass
class Arguments(CaptionArguments):
    dataset_name: str
    output: str
    model_name_or_path: str = option(DEFAULT_CAPTIONER, "A captioner or a LoRA adapter.")
    reward_name_or_path: str = option("strict", "Whose grade chooses: strict, fast, cosine, a folder or a URL.")
    by_claims: bool = option(False, "Refuse a reward that does not check claims.")
    by_sentence: bool = option(False, "For a chat model: choose each next sentence of a description in turn.")
    num_candidates: int = option(8, "Beams or samples for each photo.")
    temperature: float = option(0.0, "Above 0, such as 0.7, draw samples, which vary more than beams.")
    likelihood_weight: float = option(LIKELIHOOD_WEIGHT, "The weight of the captioner's own log-probability.")
    threshold: float | None = option(None, "Leave a photo's caption empty if no beam scores this much.")
    seed: int = 0


@as_program()
def main() -> None:
    (args,) = parse([Arguments], None)
    table = CaptionTable(args.dataset_name, args.output, ["score", "grade", "candidates"])
    reward = load_reward(args.reward_name_or_path)
    reward = as_verifier(reward).by_claims() if args.by_claims else reward
    names = "num_candidates", "likelihood_weight", "threshold", "by_sentence"
    settings = {name: getattr(args, name) for name in names}
    settings |= args.generate_options | sampling(args.temperature)
    set_seed(args.seed)
    rows = []
    for captioner, processor, batch in table.batches(args.model_name_or_path):
        choices = reward.best_captions(captioner, processor, batch, **settings)
        rows += [(photo.name, choice) for photo, choice in zip(batch, choices, strict=True)]
    table.write(rows)


if __name__ == "__main__":
    main()
