"""The `vqar-reward` command. Each command imports torch only when it runs, so that `--help` is instant."""

import typer

from vqar_reward.cli.ablate import ablate
from vqar_reward.cli.aggregate import aggregate
from vqar_reward.cli.audit import audit
from vqar_reward.cli.benchmark import benchmark
from vqar_reward.cli.calibrate import calibrate
from vqar_reward.cli.check import check
from vqar_reward.cli.command import Command
from vqar_reward.cli.compare import compare
from vqar_reward.cli.evaluate import evaluate
from vqar_reward.cli.filter import filter
from vqar_reward.cli.preferences import preferences
from vqar_reward.cli.prune import prune
from vqar_reward.cli.rate import rate
from vqar_reward.cli.rerank import rerank
from vqar_reward.cli.route import check_gate, route
from vqar_reward.cli.score import score
from vqar_reward.cli.serve import serve
from vqar_reward.cli.train import train
from vqar_reward.errors import as_program

app = typer.Typer(
    help="How likely is a person to accept this caption for this photo? Score captions, or train the reward.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_FOR_CAPTIONS = score, rerank, filter, route, prune, preferences, check, compare, audit, serve
_FOR_RATINGS = rate, aggregate, train, calibrate, check_gate, evaluate, benchmark, ablate
for command in _FOR_CAPTIONS + _FOR_RATINGS:
    app.command(cls=Command)(as_program()(command))


def main() -> None:
    app()
