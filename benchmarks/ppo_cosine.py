"""The PPO recipe, with the backbone's plain cosine in VQAR's place. It takes the same flags.

Cosine is put on the reward's logit scale, so that `--beta` and the other rewards' weights mean the same in both.
"""

from typing import Any

from transformers import set_seed

from vqar_reward.errors import as_program
from vqar_reward.evaluation.baseline import cosines
from vqar_trainers import PPOConfig, PPOTrainer
from vqar_trainers.arguments import DataArguments, ModelArguments, RewardArguments, parse
from vqar_trainers.checkpoints import claim_output_dir, train_and_save
from vqar_trainers.inputs import load_captioner, load_photos, load_reward, make_monitor, reward_functions, with_lora


@as_program()
def main() -> None:
    data, model_args, reward_args, args = parse([DataArguments, ModelArguments, RewardArguments, PPOConfig], None)
    checkpoint = claim_output_dir(args.output_dir, args.resume_from_checkpoint, data.overwrite_output_dir)
    set_seed(args.seed)
    photos, unseen = load_photos(data)
    model, processor = load_captioner(model_args.model_name_or_path, model_args, args.bf16)
    reward = load_reward(reward_args, args.device, args.feature_cache)
    scale, bias = reward.config.cosine_calibration

    def cosine(completions: list[str], image: list[Any], **_: Any) -> list[float]:
        return (scale * cosines(reward, image, completions) + bias).tolist()

    _, *others = reward_functions(reward_args, reward, args)
    trainer = PPOTrainer(with_lora(model, model_args), [cosine, *others], args, photos, processor)
    make_monitor(reward_args, reward, unseen).attach(trainer)
    train_and_save(trainer, checkpoint, data)


if __name__ == "__main__":
    main()
