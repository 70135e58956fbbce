"""Tune a captioner with PPO on the VQAR reward. `accelerate launch -m vqar_trainers.ppo` runs this."""

from collections.abc import Sequence

from vqar_reward.errors import as_program
from vqar_trainers.objectives.ppo import PPOConfig, PPOTrainer
from vqar_trainers.runs.online_recipe import run_online


@as_program()
def main(argv: Sequence[str] | None = None) -> None:
    run_online(PPOTrainer, PPOConfig, argv)


if __name__ == "__main__":
    main()
