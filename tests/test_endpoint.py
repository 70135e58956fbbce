"""A chat model as the verifier, against a mock that says no to cats."""

import base64
import io
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest
import tiny
from PIL import Image

from vqar_reward import InputError, load_claims, load_reward
from vqar_reward.errors import LoadError

KEY, PHOTO = "sk-a-key-for-the-tests", tiny.picture(0)


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body)
        if self.headers["Authorization"] != f"Bearer {server.key}":
            return self.send(401, {"error": {"message": f"Wrong key: {self.headers['Authorization']}"}})
        if len(server.requests) <= server.failures:
            return self.send(503, {})
        if server.logprobs == "refused" and body.get("logprobs"):
            return self.send(400, {"error": {"message": "logprobs is not supported"}})
        server.meeting.wait(10)
        no = "cat" in body["messages"][0]["content"][1]["text"]
        choice = {"message": {"role": "assistant", "content": server.says or ("No." if no else "Yes.")}}
        if server.logprobs == "given":
            odds = {" Yes": 0.1, "No": 0.6} if no else {" Yes": 0.5, "yes": 0.3, "No": 0.1, "The": 0.1}
            top = [{"token": token, "logprob": math.log(p)} for token, p in odds.items()]
            choice["logprobs"] = {"content": [{"token": "**", "top_logprobs": []}, top[no] | {"top_logprobs": top}]}
        self.send(200, {"choices": [choice]})

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json"), self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("vqar_reward.scorers.endpoint.cached_assets_path", lambda _: tmp_path / "answers")
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        settings = {"models": ["big"], "key": KEY, "failures": 0, "logprobs": "given", "says": None, "requests": []}
        vars(server).update(settings, meeting=threading.Barrier(1), url=f"http://127.0.0.1:{server.server_port}/v1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("logprobs", "expected"), [("given", [8 / 9, 1 / 7]), ("absent", [1, 0]), ("refused", [1, 0])])
def test_each_claim_is_asked_about_with_the_photo(mock, logprobs, expected):
    mock.logprobs, judge, caption = logprobs, load_reward(mock.url), "A dog runs. A cat sits."
    assert [claim["score"] for claim in judge.claims(PHOTO, caption)[0]] == pytest.approx(expected, abs=1e-3)
    assert judge.prune(PHOTO, caption) == ["A dog runs."]
    assert judge.by_claims().rank(PHOTO, [caption, "A dog runs.", ""])[0]["index"] == 1
    kind, _, content = mock.requests[0]["messages"][0]["content"][0]["image_url"]["url"].partition(",")
    assert kind == "data:image/jpeg;base64" and Image.open(io.BytesIO(base64.b64decode(content))).size == PHOTO.size


def test_requests_run_side_by_side_are_retried_and_are_made_once(mock):
    mock.meeting, mock.failures, caption = threading.Barrier(3), 2, "A dog runs. A man sits. A bird flies."
    first = load_reward(mock.url).claims(PHOTO, [caption, caption])
    assert load_reward(mock.url).claims(PHOTO, caption) == first[:1] and len(mock.requests) == 3 + 2
    mock.meeting = threading.Barrier(1)
    load_reward(f"{mock.url}?model=other").claims(PHOTO, caption)
    assert len(mock.requests) == 8


@pytest.mark.parametrize("says", ["Not sure.", "Yes and no.", "No idea", "I cannot say yes", "<think>Yes, it", " "])
def test_an_answer_that_is_neither_is_an_error_and_is_not_kept(mock, says):
    mock.says, judge = says, load_reward(mock.url)
    with pytest.raises(InputError, match="neither yes nor no"):
        judge.score(PHOTO, "A dog runs.")
    mock.says = "**Yes**, it is."
    assert judge.score(PHOTO, "A dog runs.") == pytest.approx([8 / 9])


def test_a_refused_key_is_not_repeated_and_a_choice_of_models_is_the_users(mock):
    mock.key = "another"
    with pytest.raises(LoadError, match="401") as error:
        load_reward(mock.url).score(PHOTO, "A dog runs.")
    assert KEY not in str(error.value)
    mock.models = ["big", "small"]
    with pytest.raises(InputError, match=r"big, small.*\?model=NAME"):
        load_reward(mock.url)


def test_the_judge_labels_claims_that_teach_the_small_verifier(mock, command, strict_folder, other_ratings, tmp_path):
    rows = pd.read_csv(other_ratings).groupby("image").head(8)
    rows.assign(image=[other_ratings.parent / name for name in rows.image]).to_csv(tmp_path / "in.csv", index=False)
    result = command("check", tmp_path / "in.csv", "--model", mock.url, "--output", tmp_path / "out")
    assert "up to 320 requests" in result.output and len(mock.requests) == 320
    assert all(KEY not in path.read_text() for path in (tmp_path / "out").iterdir())
    claims = tmp_path / "out" / "claims.jsonl"
    assert all(one.claims[0].label == ("false" if "cat" in one.caption else "true") for one in load_claims(claims))
    command("train", "--claims", claims, "--model", strict_folder, "--output", tmp_path / "small")
    figures = json.loads((tmp_path / "small" / "config.json").read_text())["provenance"]["claims"][-1]["test"]
    assert figures["new"]["auc"]["value"] > max(0.9, figures["starting"]["auc"]["value"])


def test_it_is_a_reward_and_a_witness_in_rl(mock, run, capsys):
    folder = run(reward_name_or_path=mock.url, witness_name_or_path=mock.url, by_claims=True, max_steps=2)
    last, said = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1]), capsys.readouterr().err
    assert math.isfinite(last["reward"] + last["eval_false_claims"]) and "will write 6 captions" in said
    assert "counted by big" in said
