"""The caption within what a chat model wrote, or within a dataset that is made for one."""

import re
from typing import Any

_PLACEHOLDER = re.compile(r"<image(_\d+)?>|<\|image(_\d+|_pad)?\|>|<__dj__image>|<\|__dj__eoc\|>")
_REASONING = re.compile(r"\A.*</think(ing)?>|<think(ing)?>.*\Z", re.DOTALL)  # The prompt may hold the opening tag.
_ANSWER = re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.DOTALL)


def answer(text: str) -> str:
    """Without reasoning, answer tags and image placeholders. Reasoning that never ends leaves no answer."""
    spoken = _PLACEHOLDER.sub("", _REASONING.sub("", text))
    spoken = " ".join(_ANSWER.findall(spoken) or [spoken])
    return text if spoken == text else spoken.strip()


def completion_text(completion: Any) -> str:
    """A completion is a string, or chat messages of which the last counts."""
    return answer(completion if isinstance(completion, str) else _content(completion[-1]))


def is_conversation(cell: Any) -> bool:
    return bool(cell) and isinstance(cell, list) and all(isinstance(m, dict) and {"role", "from"} & {*m} for m in cell)


def replies(messages: list[dict[str, Any]]) -> str | None:
    """All that the model says in a conversation, in OpenAI's form or LLaVA's."""
    said = [answer(_content(m)) for m in messages if m.get("role", m.get("from")) in ("assistant", "gpt", "model")]
    return " ".join(said) if said else None


def _content(message: dict[str, Any]) -> str:
    content = message.get("content", message.get("value")) or ""
    return " ".join(part["text"] for part in content if part.get("text")) if isinstance(content, list) else str(content)
