"""The caption within what a chat model wrote, or within a dataset that is made for one."""

import re
from typing import Any

_PLACEHOLDER = r"<image(?:_\d+)?>|<__dj__image>"
# What a decoder leaves in when it is not told to skip special tokens, and the turn's header that may come with it.
_CONTROL = (
    r"<\|im_start\|>assistant\b|<start_of_turn>model\b|<\|start_header_id\|>assistant\b|<\|turn>model\b|<turn\|>|"
    r"<[|\uff5c][\w\u2581]+[|\uff5c]>|</?s>|<(?:bos|eos|pad|end_of_turn|end_of_utterance)>|\[(?:CLS|SEP|PAD)\]"
)
_TOKEN = re.compile(f"{_PLACEHOLDER}|{_CONTROL}")
# Within a sentence or in quotes, a tag is something that the caption speaks of, such as a slide's text.
_SPOKEN_OF = re.compile(r"""(?<=[a-z] )<(?=/?\w+> [a-z])|(?<=["'`])<(?=/?\w+>["'`])""")
_SPOKEN_BRACKET = "\uffff"  # a noncharacter, which stands in for such a tag's bracket meanwhile
# The usual marks, and then Gemma's, Mistral's, Kimi's and gpt-oss's.
_THINK = r"<(?:seed:)?think(?:ing)?>|<\|channel>thought|\[THINK\]|\u25c1think\u25b7|<\|channel\|>analysis"
_END_THINK = r"</(?:seed:)?think(?:ing)?>|<channel\|>|\[/THINK\]|\u25c1/think\u25b7|<\|channel\|>final"
_OPEN_REASONING = re.compile(rf"\A(?:\s|{_TOKEN.pattern})*(?:{_THINK})(?:.*(?:{_END_THINK})|.*)", re.DOTALL)
_REASONING = re.compile(rf"\A.*(?:{_END_THINK})", re.DOTALL)  # The prompt may hold the opening tag.
_ANSWER = re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.DOTALL)
_HEADER_END = r"(?:[ ]*[:\r\n]|<\|end_header_id\|>)"
_ECHOED_PROMPT = re.compile(
    rf"""\A(?:\s|<[^<>\s]+>)*+(?:
        (?>(?:(?:system{_HEADER_END}|A\ chat\ between).*?)?(?:user|human){_HEADER_END})
        .*?(?:assistant|(?<=[\n>])model){_HEADER_END}
        |\[INST\].*?\[/INST\]
    )""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)


def answer(text: str) -> str:
    """Without reasoning, answer tags, control tokens and image placeholders. Endless reasoning leaves no answer."""
    spoken, is_opened = _OPEN_REASONING.subn("", text)
    spoken = _SPOKEN_OF.sub(_SPOKEN_BRACKET, spoken)
    spoken = _TOKEN.sub("", spoken if is_opened else _REASONING.sub("", spoken))
    spoken = " ".join(_ANSWER.findall(spoken) or [spoken]).replace(_SPOKEN_BRACKET, "<")
    return text if spoken == text else spoken.strip()


def without_hidden_text(text: str) -> str:
    """The answer alone, if other words stand beside it, such as reasoning or the prompt. Otherwise `text` as it is."""
    said = answer(_ECHOED_PROMPT.sub("", text))
    return text if said == text or _bare(said) == _bare(text) else said.strip()


def _bare(text: str) -> str:
    return re.sub(r"</?answer>|\s", "", _TOKEN.sub("", text))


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
