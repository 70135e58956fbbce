"""Requests to an OpenAI-compatible endpoint, such as vLLM's, Ollama's, Azure's or Vertex's."""

import base64
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from vqar_reward import web
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, RewardError, import_extra
from vqar_reward.scorers.questions import Token
from vqar_reward.text.chat_output import completion_text

KEY = "OPENAI_API_KEY"
OPTIONS = "VQAR_REQUEST_OPTIONS"
RETRIES = 12  # The client's pauses double up to 8 seconds, so these span more than a minute.
LONGEST_SIDE = 1024  # pixels. It bounds the bytes and the tokens of a request.

_TIMEOUT = 300  # seconds, which must cover a wait in a busy server's queue
_WORKERS = 16  # requests in flight at once, unless the URL names a number
_SHORTEST_SECRET = 8  # A shorter key is a placeholder, and may be a part of any word.
_DEFAULTS = {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 5}
# What to change in the defaults if the server's refusal has these words. None leaves an option out.
_ALTERNATIVES: dict[str, dict[str, Any]] = {
    r"log.?prob": {"logprobs": None},
    r"max_tokens": {"max_completion_tokens": 4096},  # It is for models whose hidden reasoning counts too.
    r"temperature": {"temperature": None},
}
_REFUSING_STATUSES = (400, 403, 413, 422, 451)  # These blame the request, and not the server.
_ROUTE = "/chat/completions"
_AZURE = re.compile(r"/openai/deployments/([^/]+)$")
_OTHER_BASES = re.compile(rf"(?:/v\d\w*(?:/openai)?|/locations/[^/]+/endpoints/[^/]+|{_ROUTE})$")


class Refusal(RewardError):
    """The server is up, and turned down what this request holds."""


class Reply(NamedTuple):
    text: str
    tokens: list[Token]  # none where the server gives no log-probabilities


def is_endpoint(url: str) -> bool:
    path = urlsplit(url).path.rstrip("/")
    return bool(_AZURE.search(path) or _OTHER_BASES.search(path))


class ChatClient:
    """`request_options` join the body of each request. Without them, those of the environment do."""

    def __init__(self, url: str, request_options: Mapping[str, Any] | None = None) -> None:
        self._openai = import_extra("openai", "endpoint", "A chat model as the verifier")
        parts = urlsplit(url)
        query = {name: values[-1] for name, values in parse_qs(parts.query).items()}
        workers = query.pop("workers", str(_WORKERS))
        named_model = query.pop("model", None)
        if parts.username or query.keys() - {"api-version"} or not workers.isdecimal():
            raise InputError(
                "An endpoint's URL takes only ?model=NAME, &workers=NUMBER and Azure's &api-version=DATE. "
                f"Put its key in {KEY}, and any request options in {OPTIONS}."
            )
        self.url = parts._replace(query="").geturl().rstrip("/").removesuffix(_ROUTE)
        self.workers = max(1, int(workers))
        self._defaults: dict[str, Any] = dict(_DEFAULTS)
        self._chosen = _checked_options(request_options)
        self._key = web.secret(KEY)

        deployment = _AZURE.search(self.url)
        self._client = self._openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            default_headers={"api-key": self._key} if deployment else None,
            default_query=query,
            max_retries=RETRIES,
            timeout=_TIMEOUT,
            http_client=self._openai.DefaultHttpxClient(
                trust_env=not web.is_loopback(parts.hostname or ""),
                follow_redirects=not deployment,  # Azure's header would go along to another host.
            ),
        )
        card = self._model_card(named_model or (deployment[1] if deployment else None))
        self.model: str = card["id"]
        self.weights: str | None = card.get("root")  # vLLM tells where it loaded them from.

    @property
    def options(self) -> dict[str, Any]:
        """All that a request holds besides the model and the message."""
        options = self._defaults | self._chosen
        if options.get("max_completion_tokens"):
            options["max_tokens"] = self._chosen.get("max_tokens")
        if not options["logprobs"]:
            options["top_logprobs"] = None
        return {name: value for name, value in options.items() if value is not None}

    def settle_options(self, photo: Photo, text: str) -> None:
        """Send a harmless message, and change each default that the server refuses by name."""
        untried = dict(_ALTERNATIVES)
        while True:
            try:
                self.reply(photo, text)
                return
            except RewardError as error:
                refused = next((pattern for pattern in untried if re.search(pattern, str(error), re.IGNORECASE)), None)
                if refused is None:
                    raise
                self._defaults |= untried.pop(refused)

    def reply(self, photo: Photo, text: str) -> Reply:
        content = [{"type": "image_url", "image_url": {"url": _data_url(photo)}}, {"type": "text", "text": text}]
        body = {"model": self.model, "messages": [{"role": "user", "content": content}], **self.options}
        with self._naming_errors():
            response = self._client.post(_ROUTE, body=body, cast_to=str)
        with self._reading(response):
            choices = json.loads(response)["choices"]
            if not choices:  # as some filters answer
                return Reply("", [])
            message = choices[0].get("message") or {}
            # Reasoning that never ends leaves no answer, and is then what the user needs to see.
            reply_text = completion_text([message]) or str(message.get("refusal") or message.get("content") or "")
            tokens = (choices[0].get("logprobs") or {}).get("content") or []
            return Reply(self._without_key(reply_text), list(map(_token, tokens)))

    def _model_card(self, name: str | None) -> dict[str, Any]:
        if name:
            with suppress(RewardError):  # Azure and Vertex list none.
                return self._listed_models().get(name, {"id": name})
            return {"id": name}
        try:
            cards = self._listed_models()
        except RewardError as error:
            raise RewardError(f"{error} If it lists no models, end its URL in ?model=NAME.") from None
        if len(cards) != 1:
            names = ", ".join(list(cards)[:8])
            raise InputError(f"{self.url} serves {len(cards)} models: {names}. End its URL in ?model=NAME.")
        return next(iter(cards.values()))

    def _listed_models(self) -> dict[str, dict[str, Any]]:
        with self._naming_errors():
            response = self._client.with_options(max_retries=2).get("/models", cast_to=str)
        with self._reading(response):
            return {card["id"]: card for card in json.loads(response)["data"]}

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except self._openai.OpenAIError as error:
            cause = self._without_key(str(error))[:300].rstrip(".")
            if getattr(error, "status_code", None) in _REFUSING_STATUSES:
                raise Refusal(f"The endpoint at {self.url} refused the request: {cause}.") from None
            raise RewardError(f"The endpoint at {self.url} failed: {cause}. Check the server, and {KEY}.") from None

    @contextmanager
    def _reading(self, response: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError):
            raise RewardError(
                f"The endpoint at {self.url} did not answer as a chat server does: "
                f"{self._without_key(response)[:200]!r}. Check the URL, and any proxy or login before it."
            ) from None

    def _without_key(self, text: str) -> str:
        """Some servers repeat a key that they refuse."""
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text


def _checked_options(request_options: Mapping[str, Any] | None) -> dict[str, Any]:
    name = OPTIONS if request_options is None else "request_options"
    try:
        if request_options is None:
            options = json.loads(os.environ.get(OPTIONS) or "{}")
        else:
            options = json.loads(json.dumps(dict(request_options)))  # They must be fit to send as JSON.
    except (TypeError, ValueError):
        options = None
    if not isinstance(options, dict):
        raise InputError(f'{name} must be a JSON object, such as {{"reasoning_effort": "none"}}.')
    if fixed := options.keys() & {"messages", "model", "stream"}:
        raise InputError(f"{name} cannot set `{min(fixed)}`. Leave it out. The URL names a model, as in ?model=NAME.")
    return options


def _token(entry: Mapping[str, Any]) -> Token:
    listed = entry.get("top_logprobs") or []
    likeliest = [(top["token"], top["logprob"]) for top in listed if top["logprob"] is not None]
    return Token(entry["token"], likeliest)


@lru_cache(64)  # A photo's claims are asked about one after another.
def _data_url(photo: Photo) -> str:
    picture = photo.open()
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=92)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
