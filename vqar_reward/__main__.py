"""The command as a module, for `accelerate launch -m vqar_reward score ...`."""

from vqar_reward.cli import main

main()
