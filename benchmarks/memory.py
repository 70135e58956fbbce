"""Time and peak memory of `vqar-reward score` as the table grows.

    python benchmarks/memory.py

The rows repeat 8 photos and 200 captions, so this measures the reading, the head and the writing, not the backbone.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vqar_trainers import demo


def main() -> None:
    photos = [example.photo.name for example in demo.load_photos()[0]]
    with tempfile.TemporaryDirectory() as folder:
        table, output = Path(folder, "pairs.csv"), Path(folder, "scored.parquet")
        for count in (10_000, 100_000):
            with table.open("w", newline="") as file:
                rows = ((photos[n % len(photos)], f"a dog with {n // 8 % 200} spots", n) for n in range(count))
                csv.writer(file).writerows([("image", "caption", "id"), *rows])
            start = time.perf_counter()
            job = subprocess.Popen([sys.executable, "-m", "vqar_reward", "score", table, "--output", output])
            _, status, usage = os.wait4(job.pid, 0)
            if status:
                raise SystemExit("The job failed.")
            print(f"{count:,} rows: {time.perf_counter() - start:.0f} s, peak {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
