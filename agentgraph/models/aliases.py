"""Aliases for the names of tools and their parameters that a provider would refuse.

They exist only between a request and its reply: the conversation keeps the real names. An alias
depends on its name alone, so it is the same at every turn and in every process.
"""

import hashlib
import re
from dataclasses import replace

from agentgraph.models.base import Reply, Request, ToolSpec
from agentgraph.models.json_values import as_dict, parse_object, to_text
from agentgraph.models.messages import Message, ToolCall
from agentgraph.models.quirks import Quirk
from agentgraph.models.schemas import portable
from agentgraph.support.memo import Memo

# A real name that ends as an alias does gets one too, so that the two can never be equal.
_UNLIKE_AN_ALIAS = r"(?<!_x[0-9a-f]{8})"
_LEGAL_TOOL = re.compile(rf"[A-Za-z_].*{_UNLIKE_AN_ALIAS}", re.S)
_LEGAL_PARAMETER = re.compile(rf"[A-Za-z0-9_.-]{{1,64}}{_UNLIKE_AN_ALIAS}")
_refused_parameters: Memo[dict[str, str]] = Memo()


def _alias(name: str) -> str:
    stem = re.sub("[^A-Za-z0-9_]+", "_", name).strip("_")
    return f"_{stem[:53]}_x{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def _parameter_aliases(tool: ToolSpec) -> dict[str, str]:
    """An alias for each parameter that needs one. The keys of nested objects may be anything."""
    if (found := _refused_parameters.by_id(id(tool))) is not None:
        return found
    names = as_dict(portable(tool.parameters)["properties"])
    aliases = {name: _alias(name) for name in names if not _LEGAL_PARAMETER.fullmatch(name)}
    return _refused_parameters.remember(tool, aliases)


class Aliases:
    """The aliases that a server with these quirks needs. `request` has them in place."""

    def __init__(self, request: Request, quirks: frozenset[Quirk]) -> None:
        tools = request.tools
        self._names: dict[str, str] = {}
        self._parameters: dict[str, dict[str, str]] = {}
        if Quirk.LETTER_STARTS_TOOL_NAME in quirks:
            names = {call.name for message in request.messages for call in message.tool_calls}
            names.update(tool.name for tool in tools)
            self._names = {name: _alias(name) for name in names if not _LEGAL_TOOL.fullmatch(name)}
        if Quirk.PLAIN_PARAMETER_NAMES in quirks:
            self._parameters = {t.name: found for t in tools if (found := _parameter_aliases(t))}
        self._affected = self._names.keys() | self._parameters.keys()
        self.request = request
        if self._affected:
            self.request = replace(
                request,
                messages=list(map(self._message, request.messages)),
                tools=list(map(self._tool, tools)),
                tool_choice=self._names.get(request.tool_choice, request.tool_choice),
            )

    def restored(self, reply: Reply) -> Reply:
        """`reply` with the real names in its calls."""
        if not self._affected:
            return reply
        real_names, calls = {alias: name for name, alias in self._names.items()}, []
        for call in reply.message.tool_calls:
            name, arguments = real_names.get(call.name, call.name), call.arguments
            # As text, which also serves arguments that are broken or recursive.
            for real, alias in self._parameters.get(name, {}).items():
                arguments = arguments.replace(f'"{alias}"', to_text(real))
            calls.append(ToolCall(call.id, name, arguments))
        return replace(reply, message=replace(reply.message, tool_calls=tuple(calls)))

    def _tool(self, tool: ToolSpec) -> ToolSpec:
        if tool.name not in self._affected:
            return tool
        schema, keys = portable(tool.parameters), self._parameters.get(tool.name, {})
        if keys:
            schema["properties"] = {keys.get(k, k): v for k, v in schema["properties"].items()}
            if required := schema.get("required"):
                schema["required"] = [keys.get(key, key) for key in required]
        return ToolSpec(self._names.get(tool.name, tool.name), tool.description, schema)

    def _message(self, message: Message) -> Message:
        if not any(call.name in self._affected for call in message.tool_calls):
            return message
        return replace(message, tool_calls=tuple(map(self._call, message.tool_calls)))

    def _call(self, call: ToolCall) -> ToolCall:
        arguments, keys = call.arguments, self._parameters.get(call.name)
        if keys and (given := parse_object(arguments)):
            arguments = to_text({keys.get(key, key): value for key, value in given.items()})
        return ToolCall(call.id, self._names.get(call.name, call.name), arguments)
