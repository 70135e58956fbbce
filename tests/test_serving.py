"""The server and its client, on loopback."""

import base64
import http.client
import json
import re
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import tiny
from test_choosing import Oracle

from vqar_reward import InputError, Scorer, load_reward
from vqar_reward.apps.serving import batcher, request_reading
from vqar_reward.apps.serving import reward_server as server
from vqar_reward.data.images import Photo
from vqar_reward.errors import LoadError
from vqar_reward.scorers import remote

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
    monkeypatch.setattr(remote, "RETRY", remote.RETRY.new(total=2, backoff_factor=0))
    monkeypatch.setattr(server, "_CONNECTIONS", 32)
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
        ({"images": [ENCODED], "captions": ["a"] * (request_reading.MAX_PAIRS + 1)}, 413),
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


@pytest.mark.parametrize(
    "tokens",
    [
        "<fake_token_around_image><row_1_col_1><image><image>\n<fake_token_around_image><global-img><image>",
        "<image> <image> <image>",
        "\n\n<start_of_image><image_soft_token><image_soft_token><end_of_image>\n\n",
    ],
)
def test_a_querys_expanded_photo_tokens_are_no_part_of_its_caption(tokens):
    (held := Held()).go.set()
    prompt, response = "<bos>User:<image>Describe it.<end_of_utterance>\nAssistant:", "- a dog\n- a cat"
    body = {"query": [f"{prompt.replace('<image>', tokens)} {response}<end_of_utterance>"], "prompts": [prompt]}
    found = server.make_app(held).test_client().post("/get_reward", json=body | {"labels": [ENCODED]}).json
    assert found["extra_logs"]["vqar_grade"] == [len(response)]


def test_openrlhfs_clipping_ties_no_two_grades():
    class Numbers(Held):
        def raw_logits(self, photos, captions, progress):
            return np.array(captions, np.float32)

    grades = ["-30", "-12", "-9", "2.5", "9", "10.5", "12.7", "40"]
    body = {"query": grades, "prompts": [""] * 8, "labels": [ENCODED] * 8}
    rewards = server.make_app(Numbers()).test_client().post("/get_reward", json=body).json["rewards"]
    assert (np.diff([-10, *rewards, 10]) > 0).all() and rewards[2:5] == [-9, 2.5, 9]


def test_clients_that_keep_their_connections_hold_no_places(serve):
    address = serve(Held()).address.removeprefix("http://")
    with ExitStack() as clients:
        for _ in range(2 * server._CONNECTIONS):
            client = clients.enter_context(closing(http.client.HTTPConnection(address, timeout=20)))
            client.request("GET", "/health", headers={"Connection": "keep-alive"})
            response = client.getresponse()
            assert json.load(response) == {"status": "ok"} and response.headers["Connection"] == "close"


def test_a_whole_rollout_of_single_requests_is_answered():
    (held := Held()).go.set()
    running = server.Server(held, "127.0.0.1", 0, None)
    threading.Thread(target=running.run, daemon=True).start()
    with ThreadPoolExecutor(256) as pool:
        bodies = [{"images": [ENCODED], "captions": ["a" * length]} for length in range(1, 1025)]
        answers = list(pool.map(lambda body: post(f"{running.address}/score", body), bodies))
    running.stopping.set()
    assert [body and body["logits"][0] for _, body in answers] == list(range(1, 1025))


def test_a_strict_server_gives_claims_and_the_tally(serve, strict):
    client, captions = (
        load_reward(serve(strict).address),
        ["- A red dog runs.\n- The cat sits on the snow", "", "a bird"],
    )
    for found, expected in zip(client.claims(PHOTO, captions), strict.claims(PHOTO, captions), strict=True):
        assert found == [
            claim | {key: pytest.approx(claim[key], abs=1e-5) for key in ("score", "vague")} for claim in expected
        ]
    for tally in (client.by_claims(), load_reward(serve(strict.by_claims()).address)):
        np.testing.assert_allclose(tally.logits(PHOTO, captions), strict.by_claims().logits(PHOTO, captions), atol=1e-4)


def test_a_fast_server_says_that_it_has_no_tally(reward):
    body = {"images": [ENCODED], "captions": ["a dog"], "by_claims": True}
    assert "--model strict" in server.make_app(reward).test_client().post("/score", json=body).json["error"]


def test_the_token_goes_to_no_proxy_and_into_no_message(serve, reward, monkeypatch):
    proxy = serve(reward).address  # It would answer 404 to what is meant for another server.
    monkeypatch.setenv("http_proxy", proxy), monkeypatch.setenv("no_proxy", ""), monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("VQAR_REWARD_TOKEN", f"{TOKEN}\n")
    (held := Held()).go.set()
    url = serve(held, TOKEN).address
    assert load_reward(url).logits(PHOTO, "abc").tolist() == [3]
    monkeypatch.setenv("VQAR_REWARD_TOKEN", f"{TOKEN}\nx")
    with pytest.raises(InputError) as error:
        load_reward(url)
    assert TOKEN not in str(error.value)


def test_an_oversize_request_is_named(serve, reward, monkeypatch):
    monkeypatch.setattr(request_reading, "MAX_BYTES", 1000)
    with pytest.raises(LoadError, match=r"413.*resize its photos"):
        load_reward(serve(reward).address).logits(PHOTO, "a dog " * 400)


def test_the_clients_pauses_outlast_a_restart_of_a_minute():
    retry, pauses = remote.RETRY, []
    for _ in range(remote.RETRY.total):
        retry = retry.increment("POST", error=ConnectionError())
        pauses.append(retry.get_backoff_time())
    assert sum(pauses) > 90


def test_a_run_that_loses_its_server_saves_and_resumes_as_if_it_had_not(serve, run, tmp_path, capsys):
    class Dying(Held):
        calls = 99

        def raw_logits(self, *given):
            self.go.set()
            if len(self.batches) >= self.calls:
                raise RuntimeError("out of memory")
            return super().raw_logits(*given)

    settings = {"reward_name_or_path": serve(dying := Dying()).address, "eval_steps": 9, "bf16": False}
    whole = run(**settings, output_dir=tmp_path / "whole")
    dying.calls = len(dying.batches) // 2  # the monitor's first look, and one rollout
    dying.batches = []
    with pytest.raises(SystemExit):
        run(**settings)
    assert "The run saved checkpoint-2" in capsys.readouterr().err
    dying.calls = 99
    resumed = run(**settings, resume_from_checkpoint="latest")
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


HOOK_CALLS = {
    "verl": "[compute_score('d', t, '', {'image': {'path': 'a.png', 'bytes': None}}, model=URL) for t in TEXTS]",
    "swift": "orms['vqar']()(TEXTS, images=[[{'path': 'a.png'}]] * len(TEXTS), solution=None)",
    "easyr1": "[r['overall'] for r in compute_score([{'response': t, 'ground_truth': 'a.png'} for t in TEXTS], URL)]",
}


@pytest.mark.parametrize("name", HOOK_CALLS)
def test_a_hook_works_with_the_standard_library_alone(serve, name, tmp_path, monkeypatch):
    monkeypatch.setenv("VQAR_REWARD_TOKEN", TOKEN)
    monkeypatch.setenv("VQAR_REWARD_URL", url := serve(tally := Oracle().by_claims(), TOKEN).address)
    shutil.copy(Path(__file__).parents[1] / "recipes" / f"{name}_reward.py", tmp_path / "hook.py")
    (tmp_path / "a.png").write_bytes(PHOTO)
    (tmp_path / "swift").mkdir()
    (tmp_path / "swift" / "rewards.py").write_text("ORM, orms = object, {}")
    texts = ["<think>A cat?</think>A dog runs.<|im_end|>", "A cat sits."] * 5
    script = f"from hook import *; URL, TEXTS = {url!r}, {texts!r}; print({HOOK_CALLS[name]})"
    done = subprocess.run([sys.executable, "-S", "-E", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout or done.stderr) == pytest.approx(
        tally.logits(PHOTO, ["A dog runs.", "A cat sits."] * 5)
    )


@pytest.fixture
def photo_site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.mark.parametrize("name", HOOK_CALLS)
def test_a_hook_takes_every_form_of_photo_that_the_frameworks_do(name, photo_site, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "swift.rewards", SimpleNamespace(ORM=object, orms={}))
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(tmp_path))
    content = runpy.run_path(str(Path(__file__).parents[1] / "recipes" / f"{name}_reward.py"))["_content"]
    (tmp_path / "in-the-root.png").write_bytes(PHOTO)
    cells = [
        f"{photo_site}/in-the-root.png",
        [{"path": "in-the-root.png"}],
        ENCODED,
        f"data:image/png;base64,{ENCODED}",
    ]
    assert list(map(content, cells)) == [PHOTO] * 4
    in_print = tiny.picture(0).convert("CMYK")
    assert Photo(content(in_print)).open().tobytes() == Photo(in_print).open().tobytes()
    monkeypatch.setitem(content.__globals__, "PAUSES", ())
    with pytest.raises(RuntimeError, match=r"absent\.png cannot be downloaded.*404"):
        content(f"{photo_site}/absent.png")
