"""Where the first release kept PPO. Programs, and the `training_args.bin` of its checkpoints, still name it."""

from vqar_trainers.objectives.ppo import PPOConfig, PPOTrainer

__all__ = ["PPOConfig", "PPOTrainer"]
