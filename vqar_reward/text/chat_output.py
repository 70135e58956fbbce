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
    rest, had_opening_tag = _OPEN_REASONING.subn("", text)
    rest = _SPOKEN_OF.sub(_SPOKEN_BRACKET, rest)
    if not had_opening_tag:
        rest = _REASONING.sub("", rest)
    rest = _TOKEN.sub("", rest)
    if tagged_answers := _ANSWER.findall(rest):
        rest = " ".join(tagged_answers)
    rest = rest.replace(_SPOKEN_BRACKET, "<")
    return text if rest == text else rest.strip()


def without_hidden_text(text: str) -> str:
    """The answer alone, if other words stand beside it, such as reasoning or the prompt. Otherwise `text` as it is."""
    reply = answer(_ECHOED_PROMPT.sub("", text))
    return text if reply == text or _bare(reply) == _bare(text) else reply.strip()


def _bare(text: str) -> str:
    return re.sub(r"</?answer>|\s", "", _TOKEN.sub("", text))


def completion_text(completion: Any) -> str:
    """A completion is a string, or chat messages of which the last counts."""
    return answer(completion if isinstance(completion, str) else _content(completion[-1]))


def is_conversation(cell: Any) -> bool:
    return bool(cell) and isinstance(cell, list) and all(map(_is_message, cell))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)


def replies(messages: list[dict[str, Any]]) -> str | None:
    """All that the model says in a conversation, in OpenAI's form or LLaVA's."""
    answers = []
    for message in messages:
        speaker = message.get("role", message.get("from"))
        if speaker in ("assistant", "gpt", "model"):
            answers.append(answer(_content(message)))
    return " ".join(answers) if answers else None


def _content(message: dict[str, Any]) -> str:
    content = message.get("content", message.get("value")) or ""
    if isinstance(content, list):
        return " ".join(part["text"] for part in content if part.get("text"))
    return str(content)
