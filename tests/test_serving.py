"""The server and its client, on loopback."""

import base64
import json
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import tiny

from vqar_reward import InputError, Scorer, load_reward
from vqar_reward.data.images import Photo
from vqar_reward.errors import LoadError
from vqar_reward.scorers import remote
from vqar_reward.serving import batcher, server

TOKEN = "a-token-for-the-tests"
PHOTO = Photo(tiny.picture(0)).content()
ENCODED = base64.b64encode(PHOTO).decode()


class Held(Scorer):
    """It answers when it is let go."""

    fingerprint = "held"

    def __init__(self):
        self.go, self.batches = threading.Event(), []

    def raw_logits(self, photos, captions, progress):
        self.batches.append(len(captions))
        self.go.wait(30)
        return np.array(list(map(len, captions)), np.float32)


def post(url, body):
    try:
        with build_opener(ProxyHandler({})).open(url, json.dumps(body).encode(), timeout=30) as response:
            return response.status, json.load(response)
    except HTTPError as error:
        return error.code, None


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    started = []

    def start(reward, token=None):
        started.append(one := server.Server(reward, "127.0.0.1", 0, token))
        one.thread = threading.Thread(target=one.run, daemon=True)
        one.thread.start()
        return one

    yield start
    for one in started:
        one.stopping.set()


def test_one_bad_pair_gets_its_own_error(reward, tmp_path):
    (tmp_path / "real.png").write_bytes(PHOTO)
    cut = base64.b64encode(PHOTO[:60]).decode()
    images = [ENCODED, str(tmp_path / "real.png"), cut, None, 0, 0, 6]
    captions = ["a dog", "a dog", "a dog", "a dog", 7, "a cat", "a cat"]
    client = server.make_app(reward).test_client()
    found = client.post("/score", json={"images": images, "captions": captions}).json
    assert [error is None for error in found["errors"]] == [True, False, False, False, False, True, False]
    assert [score for score in found["scores"] if score is not None] == pytest.approx(
        reward.score(PHOTO, ["a dog", "a cat"])
    )
    assert client.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ([], 400),
        ({"images": [ENCODED] * 2, "captions": ["a"] * 3}, 400),
        ({"images": [ENCODED], "captions": ["a"], "form": "no"}, 400),
        ({"images": [ENCODED], "captions": ["a"] * (server.MAX_PAIRS + 1)}, 413),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(body, status):
    response = server.make_app(Held()).test_client().post("/score", json=body)
    assert response.status_code == status and response.json["error"]


def test_requests_are_batched_a_full_queue_says_so_and_a_stop_loses_nothing(serve, monkeypatch):
    monkeypatch.setattr(batcher, "MAX_REQUESTS", 4)
    running = serve(held := Held())

    def ask(length):
        return post(f"{running.address}/score", {"images": [ENCODED], "captions": ["a" * length]})

    with ThreadPoolExecutor(5) as pool:
        answers = [pool.submit(ask, 1)]
        until(lambda: held.batches)
        answers += [pool.submit(ask, length) for length in range(2, 6)]
        until(lambda: any(answer.done() for answer in answers))
        running.stopping.set()
        assert ask(9)[0] == 503 and running.thread.is_alive()
        held.go.set()
        running.thread.join(30)
    results = [answer.result() for answer in answers]
    assert sorted(status for status, _ in results) == [200, 200, 200, 200, 429] and held.batches == [1, 3]
    assert all(body["logits"] == [length] for length, (_, body) in enumerate(results, start=1) if body)


def test_a_url_is_a_scorer_like_any_other(serve, reward, run, monkeypatch):
    monkeypatch.setattr(remote, "_PAIRS", 3)
    client = load_reward(url := serve(reward).address)
    photos, captions = [tiny.picture(seed % 2) for seed in range(7)], [f"dog {tiny.sentence(n)} the" for n in range(7)]
    for form in (True, False):
        np.testing.assert_allclose(
            client.logits(photos, captions, form=form), reward.logits(photos, captions, form=form), atol=1e-5
        )
    assert client.calibration.thresholds == reward.calibration.thresholds
    with pytest.raises(InputError, match="not an image"):
        client.score(b"not a photo", "a dog")
    assert '"eval_reward"' in (run(reward_name_or_path=url, max_steps=1) / "metrics.jsonl").read_text()


def test_a_failing_server_is_tried_again_and_never_gives_a_reward(serve):
    class Failing(Held):
        def raw_logits(self, *given):
            self.go.set()
            logits = super().raw_logits(*given)
            if len(self.batches) != 3:
                raise RuntimeError("out of memory")
            return logits

    client = load_reward(serve(Failing()).address)
    assert client.logits(PHOTO, "abc").tolist() == [3]
    with pytest.raises(LoadError, match="failed 3 times"):
        client.as_trl_reward()(completions=["abc"], image=[PHOTO])


def test_a_token_is_needed_where_there_is_one(serve, reward, monkeypatch):
    url = serve(reward, TOKEN).address
    with pytest.raises(LoadError, match="401"):
        load_reward(url)
    monkeypatch.setenv("VQAR_REWARD_TOKEN", TOKEN)
    assert load_reward(url).score(PHOTO, "a dog") == pytest.approx(reward.score(PHOTO, "a dog"))


def test_the_forms_that_openrlhf_and_verl_define(reward, reward_folder):
    (expected,) = reward.logits(PHOTO, "a dog runs")
    prompt = "<|im_start|>user\n<|image_pad|>Describe it.<|im_end|>\n<|im_start|>assistant\n"
    query = prompt.replace("<|image_pad|>", "<|image_pad|>" * 4) + "a dog runs<|im_end|>"
    client = server.make_app(reward).test_client()
    found = client.post("/get_reward", json={"query": [query], "prompts": [prompt], "labels": [ENCODED]}).json
    assert set(found) == {"rewards", "scores", "extra_logs"} and found["rewards"] == pytest.approx([expected])
    assert client.post("/get_reward", json={"query": [query], "prompts": [prompt], "labels": [""]}).status_code == 400

    compute_score = runpy.run_path(str(Path(__file__).parents[1] / "recipes" / "verl_reward.py"))["compute_score"]
    row = {"data_source": "photos", "solution_str": "a dog runs", "ground_truth": "", "extra_info": {"image": PHOTO}}
    assert compute_score(**row, model=str(reward_folder)) == pytest.approx(expected, abs=0.05)


def test_the_command_serves_until_it_is_told_to_stop(reward_folder):
    words = [sys.executable, "-m", "vqar_reward", "serve", "--model", reward_folder, "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            assert post(f"{url}/score", {"images": [ENCODED], "captions": ["a dog"]})[0] == 200
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
        finally:
            process.kill()
