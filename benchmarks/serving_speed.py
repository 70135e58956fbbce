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
CAPTIONS = 8  # in each request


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
        all_photos = [photo for photos, _ in requests for photo in photos]
        all_captions = [caption for _, captions in requests for caption in captions]
        times.append([seconds(library.score, all_photos, all_captions), seconds(together, requests)])
    direct, served = CLIENTS * CAPTIONS / np.array(times).T
    print(f"Pairs a second: {spread(served)} served, {spread(direct)} direct. Ratio: {spread(served / direct)}.")
    median, slow = np.percentile(latencies, [50, 95])
    print(f"Latency: median {median:.1f} s, 95th percentile {slow:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2)
    repeats = parser.parse_args().repeats
    command = [sys.executable, "-m", "vqar_reward", "serve", "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            url = next(match[0] for line in server.stdout if (match := re.search(r"http://\S+", line)))
            compare(url, Workload(Path(folder)), repeats)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
