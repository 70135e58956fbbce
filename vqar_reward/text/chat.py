"""The caption within what a chat model wrote, or within a dataset that is made for one."""

import re
from typing import Any

_PLACEHOLDER = r"<image(?:_\d+)?>|<__dj__image>"
# What a decoder leaves in when it is not told to skip special tokens, and the turn's header that may come with it.
_CONTROL = (
    r"<\|im_start\|>assistant\b|<start_of_turn>model\b|<\|start_header_id\|>assistant\b|"
    r"<[|\uff5c][\w\u2581]+[|\uff5c]>|</?s>|<(?:bos|eos|pad|end_of_turn|end_of_utterance)>|\[(?:CLS|SEP|PAD)\]"
)
# Within a sentence or in quotes, a tag is something that the caption speaks of, such as a slide's text.
_SPOKEN_OF = re.compile(r"""(?<=[a-z] )<(?=/?\w+> [a-z])|(?<=["'`])<(?=/?\w+>["'`])""")
_SPOKEN_BRACKET = "\uffff"  # a noncharacter, which stands in for such a tag's bracket meanwhile
_OPEN_REASONING = re.compile(r"\A\s*<think(?:ing)?>(?:.*</think(?:ing)?>|.*)", re.DOTALL)
_REASONING = re.compile(r"\A.*</think(?:ing)?>", re.DOTALL)  # The prompt may hold the opening tag.
_ANSWER = re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.DOTALL)


def answer(text: str) -> str:
    """Without reasoning, answer tags, control tokens and image placeholders. Endless reasoning leaves no answer."""
    spoken = _SPOKEN_OF.sub(_SPOKEN_BRACKET, text)
    spoken = re.sub(f"{_PLACEHOLDER}|{_CONTROL}", "", spoken)
    if _OPEN_REASONING.match(spoken):
        spoken = _SPOKEN_OF.sub(_SPOKEN_BRACKET, _OPEN_REASONING.sub("", spoken.replace(_SPOKEN_BRACKET, "<")))
    else:
        spoken = _REASONING.sub("", spoken)
    spoken = " ".join(_ANSWER.findall(spoken) or [spoken]).replace(_SPOKEN_BRACKET, "<")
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
