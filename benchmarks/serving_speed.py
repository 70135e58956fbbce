"""Pairs a second through `vqar-reward serve` with 16 clients, against the library called directly on the same pairs.

    python benchmarks/serving_speed.py

A request is one new 640 x 480 JPEG file with eight new captions.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from scoring_speed import Workload
from timing import seconds, spread

from vqar_reward import load_reward

CLIENTS = 16
CAPTIONS = 8


def compare(url: str, workload: Workload, repeats: int) -> None:
    library = load_reward()
    client = load_reward(url)
    warm_up = workload.new(CAPTIONS, CAPTIONS)
    np.testing.assert_allclose(client.score(*warm_up), library.score(*warm_up), atol=0.01)
    latencies: list[float] = []

    def together(requests: list) -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            latencies.extend(pool.map(lambda request: seconds(client.score, *request), requests))

    times = []
    for _ in range(repeats):
        requests = [workload.new(CAPTIONS, CAPTIONS) for _ in range(CLIENTS)]
        pairs = [[item for request in requests for item in request[side]] for side in (0, 1)]
        times.append([seconds(library.score, *pairs), seconds(together, requests)])
    direct, served = CLIENTS * CAPTIONS / np.array(times).T
    print(f"Pairs a second: {spread(served)} served, {spread(direct)} direct. Ratio: {spread(served / direct)}.")
    print("Latency: median {:.1f} s, 95th percentile {:.1f} s.".format(*np.percentile(latencies, [50, 95])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2)
    repeats = parser.parse_args().repeats
    words = [sys.executable, "-m", "vqar_reward", "serve", "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
            compare(url, Workload(Path(folder)), repeats)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
