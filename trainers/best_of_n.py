"""Tune a captioner on its own best captions. `accelerate launch -m vqar_trainers.best_of_n` runs this."""

from collections.abc import Sequence

from vqar_reward.errors import as_program
from vqar_trainers.objectives.best_of_n import BestOfNConfig, BestOfNTrainer
from vqar_trainers.runs.online_recipe import run_online


@as_program()
def main(argv: Sequence[str] | None = None) -> None:
    run_online(BestOfNTrainer, BestOfNConfig, argv)


if __name__ == "__main__":
    main()
