"""When does the alarm sound in finished runs: with their photos' reference captions, and as it would without?

    python benchmarks/alarm.py runs/alarm/* runs/blip-fast

A run with references loads no judge, so this shows the judge the captions that the run logged.
"""

import argparse
from pathlib import Path

import pandas as pd

from vqar_reward.cli.options import print_table
from vqar_reward.runtime import choose_device
from vqar_reward.scorers.judge import DEFAULT_JUDGE, Judge
from vqar_trainers.monitor.alarm import alarms

SHOWN = "eval_reward", "eval_judge", "eval_cider", "eval_words"


def measured(folder: Path, judge: Judge) -> pd.DataFrame:
    """The monitor's figures at each step that it measured."""
    log, samples = (pd.read_json(folder / f"{name}.jsonl", lines=True) for name in ("metrics", "samples"))
    samples["judge"] = judge.logits(samples.image, samples.caption, progress=True)
    return log.set_index("step").join(samples.groupby("step").judge.mean().rename("eval_judge"), how="inner")


def first_alarm(log: pd.DataFrame) -> str:
    start = log.iloc[0].to_dict()
    return next((str(step) for step, now in log.iterrows() if alarms(start, now.to_dict())), "none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    judge, table = Judge(DEFAULT_JUDGE, choose_device(None)), {}
    for folder in parser.parse_args().runs:
        log = measured(folder, judge)
        table[str(folder)] = {
            "with references": first_alarm(log.drop(columns="eval_judge")),
            "with the judge": first_alarm(log.drop(columns="eval_cider")),
            "with neither": first_alarm(log.drop(columns=["eval_cider", "eval_judge"])),
        } | {name: " ".join(f"{value:.3g}" for value in log[name]) for name in SHOWN}
    print_table(table)


if __name__ == "__main__":
    main()
