"""The `vqar-reward` command. Each command imports torch only when it runs, so that `--help` is instant."""

import typer

from vqar_reward.cli.ablate import ablate
from vqar_reward.cli.calibrate import calibrate
from vqar_reward.cli.evaluate import evaluate
from vqar_reward.cli.train import train
from vqar_reward.errors import as_program

app = typer.Typer(
    help="Train and check a reward that says how likely a person is to accept a caption for a photo.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, calibrate, evaluate, ablate):
    app.command()(as_program()(command))


def main() -> None:
    app()
