"""Turning a request into the text of a prompt, through the model's chat template."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from agentgraph.errors import ModelError
from agentgraph.models.base import Request, ToolSpec
from agentgraph.models.json_values import json_or_text
from agentgraph.models.local.grammar import GENERIC_SYNTAX, CallSyntax, to_json
from agentgraph.models.messages import Message, ToolCall

ChatItem = dict[str, Any]
Template = Callable[[list[ChatItem], list[ChatItem] | None, bool], str]
"""Renders turns, tools, and whether to open the assistant's next turn."""

TOOLS_PROMPT = """You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>

When no tool is needed, reply in plain words."""
AFTER_RESULTS = "Now answer me in a plain sentence, unless a step of my request is still undone."

# A Unicode noncharacter. It marks where a prompt is cut, so no special token forms across it.
_CUT = "\ufdd0"


class ChatFormat:
    """Writes prompts for one model, with its template's tool format if it has a usable one."""

    def __init__(self, template: Template, special_tokens: Collection[str]) -> None:
        self._template = template
        starts = "|".join(re.escape(token) for token in special_tokens if len(token) > 1)
        self._special_start = re.compile(f"(?={starts})(.)" if starts else "(?!)(.)", re.DOTALL)
        own_syntax = _learn_syntax(template, special_tokens)
        self._knows_tools = own_syntax is not None
        self._knows_system = _takes_system_turn(template)
        self.syntax = own_syntax or GENERIC_SYNTAX

    def render(self, request: Request) -> list[str]:
        """The prompt, in pieces to tokenize one by one.

        A special token typed in a message or a schema is cut in two, so it stays text.
        """
        messages = [*request.messages, *_format_instruction(request)]
        tools = [_describe(tool) for tool in request.tools]
        if self._knows_tools:
            turns = [_native_turn(message) for message in messages]
        else:
            turns, tools = _generic_turns(messages, tools), []
        if not self._knows_system:
            turns = [{**t, "role": "user"} if t["role"] == "system" else t for t in turns]
        turns, tools = self._cut_special([_merge_neighbours(turns), tools])
        try:
            return self._template(turns, tools or None, True).split(_CUT)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ModelError(f"The model's chat template refused the messages: {error}") from error

    def _cut_special(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special_start.sub(rf"\1{_CUT}", value)
        if isinstance(value, dict):
            return {self._cut_special(key): self._cut_special(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._cut_special(item) for item in value]
        return value


def _format_instruction(request: Request) -> list[Message]:
    # It goes last, where it leaves the cached start of the prompt alone.
    if request.response_format == "text":
        return []
    if request.response_format == "json":
        return [Message("user", "Give the answer as a JSON object.")]
    schema = to_json(request.response_format)
    return [Message("user", f"Give the answer as a JSON object that fits this schema: {schema}")]


def _describe(tool: ToolSpec) -> ChatItem:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _native_turn(message: Message) -> ChatItem:
    turn: ChatItem = {"role": message.role, "content": message.text}
    if message.role == "tool":
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.name, "arguments": json_or_text(c.arguments)},
            }
            for c in message.tool_calls
        ]
    return turn


def _generic_turns(messages: Sequence[Message], tools: list[ChatItem]) -> list[ChatItem]:
    """Tools, calls and results written out as text, for a template that would drop them."""
    turns = []
    for message in messages:
        if message.role == "tool":
            result = message.text.replace("</tool_response>", r"<\/tool_response>")
            turns.append({"role": "user", "content": f"<tool_response>{result}</tool_response>"})
            continue
        calls = [(call.name, json_or_text(call.arguments)) for call in message.tool_calls]
        parts = [message.text, GENERIC_SYNTAX.write(calls) if calls else ""]
        turns.append({"role": message.role, "content": "\n".join(filter(None, parts))})
    # With no instruction after a result, a small model calls tools for ever. Earlier results get
    # none: having seen it answered with a call, the model would copy that.
    if messages[-1].role == "tool":
        turns.append({"role": "user", "content": AFTER_RESULTS})
    if tools:
        listing = TOOLS_PROMPT.format(tools=to_json([tool["function"] for tool in tools]))
        turns.insert(int(turns[0]["role"] == "system"), {"role": "system", "content": listing})
    return turns


def _merge_neighbours(turns: list[ChatItem]) -> list[ChatItem]:
    """Join neighbouring messages of one role, since many templates insist that roles alternate."""
    merged: list[ChatItem] = []
    for turn in turns:
        if merged and turn["role"] == merged[-1]["role"] and turn["role"] in ("system", "user"):
            merged[-1] = {**turn, "content": f"{merged[-1]['content']}\n\n{turn['content']}"}
        else:
            merged.append(turn)
    return merged


def _try_render(
    template: Template, messages: list[Message], tools: list[ChatItem] | None, open_turn: bool
) -> str:
    try:
        return template([_native_turn(message) for message in messages], tools, open_turn)
    except Exception:
        return ""


def _takes_system_turn(template: Template) -> bool:
    messages = [Message("system", "probe_system"), Message("user", "?")]
    return "probe_system" in _try_render(template, messages, None, True)


def _learn_syntax(template: Template, special_tokens: Collection[str]) -> CallSyntax | None:
    """Have the template write sample calls, and read off the text around their parts.

    None if it drops tools, calls or results, or spells a call as anything but a name and JSON.
    """
    tools = [_describe(ToolSpec("probe_tool", "probe_description"))]
    question = Message("user", "?")
    call = ToolCall("probe0001", "probe_tool", '{"probe_key": 1}')
    result = Message("tool", "probe_result", tool_call_id=call.id)
    one_call = Message("assistant", tool_calls=(call,))

    whole_round = _try_render(template, [question, one_call, result], tools, True)
    if "probe_description" not in whole_round or "probe_result" not in whole_round:
        return None
    prompt = _try_render(template, [question], tools, True)

    def text_between_parts(reply: Message) -> list[str]:
        text = _try_render(template, [question, reply], tools, False)
        if not text.startswith(prompt) or call.arguments not in text or call.id in text:
            return []
        return re.split(f"{call.name}|{re.escape(call.arguments)}", text[len(prompt) :])

    single = text_between_parts(one_call)
    if len(single) != 3:
        return None
    # A reasoning model's template writes an empty thought before the calls.
    opening = single[0].rpartition("</think>")[2].lstrip()
    middle, closing = single[1], single[2].rstrip()
    end_of_turn = max((t for t in special_tokens if closing.endswith(t)), key=len, default="")
    if not (opening and middle and end_of_turn):
        return None
    double = text_between_parts(replace(one_call, tool_calls=(call, call)))
    separator = double[2] if len(double) == 5 else None
    return CallSyntax(opening, middle, separator, closing.removesuffix(end_of_turn))
