"""The checks of `agentgraph check-model`: small requests whose right answer is easy to verify."""

import asyncio
import struct
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from agentgraph import ModelError
from agentgraph.cli.output import flattened, say
from agentgraph.journal.usage import Bill, Charge
from agentgraph.models import (
    Anthropic,
    Document,
    Gemini,
    Image,
    Message,
    Model,
    Reply,
    Request,
    ToolCall,
    ToolSpec,
    resolve_model,
)
from agentgraph.models.base import OnText
from agentgraph.models.json_values import parse_object
from agentgraph.models.prices import attributed
from agentgraph.support.text import shorten

Check = Callable[[Model], Awaitable[str | None]]
_REQUESTS_AT_ONCE = 4
_CODE = "4817"
_ASK = Message("user", "What is the code of the north door?")
_LOOKUP = ToolSpec(
    "door_code",
    "Look up the code of a door.",
    {"type": "object", "properties": {"door": {"type": "string"}}, "required": ["door"]},
)
_FORMAT = {
    "type": "object",
    "properties": {"code": {"type": "integer"}},
    "required": ["code"],
    "additionalProperties": False,
}
_FACT = f"The code of the north door is {_CODE}."
_CALLED = Message("assistant", tool_calls=(ToolCall("other.1", _LOOKUP.name, '{"door": "north"}'),))


class _WrongReplyError(Exception):
    """The server took the request, but the reply is not what was asked for."""


class _NotOfferedError(Exception):
    """The model lacks something that agents can do without."""


class Metered:
    """Wraps a model, and adds up the tokens and cost of its replies in `bill`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.bill = Bill()

    async def generate(self, request: Request, on_text: OnText | None = None) -> Reply:
        """Pass `request` on."""
        reply = attributed(await self._model.generate(request, on_text=on_text), self._model)
        self.bill.add(reply.usage, Charge(reply.model, reply.cost))
        return reply


def _expect(holds: object, wanted: str, reply: Reply) -> None:
    if not holds:
        said = reply.message.text or " ".join(call.name for call in reply.message.tool_calls)
        raise _WrongReplyError(
            f"expected {wanted}, and got {shorten(said, 100)!r} ({reply.finish})"
        )


async def _gives_the_code(model: Model, *messages: Message, **fields: Any) -> Reply:
    reply = await model.generate(Request(messages, **fields))
    _expect(_CODE in reply.message.text, f"the code {_CODE}", reply)
    if "response_format" in fields:
        _expect(parse_object(reply.message.text) == {"code": int(_CODE)}, "only JSON", reply)
    return reply


async def _called(model: Model, request: Request, on_text: OnText | None = None) -> list[Message]:
    """Check that the model calls the tool, and give its message followed by the tool's results."""
    reply = await model.generate(request, on_text=on_text)
    calls = reply.message.tool_calls
    _expect(calls and "door" in (parse_object(calls[0].arguments) or {}), "a tool call", reply)
    return [reply.message, *(Message("tool", _FACT, tool_call_id=call.id) for call in calls)]


async def _text(model: Model) -> None:
    await _gives_the_code(model, Message("system", _FACT), _ASK)


async def _stream(model: Model) -> str:
    pieces: list[str] = []
    request = Request([Message("user", "Count from 1 to 30.")])
    reply = await model.generate(request, on_text=pieces.append)
    _expect(pieces and "".join(pieces) == reply.message.text, "pieces that add up", reply)
    _expect(reply.usage.input_tokens and reply.usage.output_tokens, "token counts", reply)
    return f"{len(pieces)} pieces"


async def _tools(model: Model) -> str | None:
    turn = await _called(model, Request([_ASK], [_LOOKUP]), on_text=len)
    await _gives_the_code(model, _ASK, *turn, tools=[_LOOKUP])
    return "its thinking was taken back" if turn[0].echo else None


async def _choice(model: Model) -> None:
    turn = await _called(model, Request([_ASK], [_LOOKUP], _LOOKUP.name))
    await _gives_the_code(model, _ASK, *turn, tools=[_LOOKUP], tool_choice="none")


async def _structured(model: Model) -> None:
    await _gives_the_code(model, Message("system", _FACT), _ASK, response_format=_FORMAT)


async def _tools_and_format(model: Model) -> None:
    turn = await _called(model, Request([_ASK], [_LOOKUP], response_format=_FORMAT))
    await _gives_the_code(model, _ASK, *turn, tools=[_LOOKUP], response_format=_FORMAT)


async def _trimmed(model: Model) -> None:
    earlier = [Message("user", "Hello."), Message("assistant", "Hello.")]
    turn = await _called(model, Request([*earlier, _ASK], [_LOOKUP]))
    await _gives_the_code(model, _ASK, *turn, tools=[_LOOKUP])


async def _foreign(model: Model) -> None:
    result = Message("tool", _FACT, tool_call_id="other.1")
    await _gives_the_code(model, _ASK, _CALLED, result, tools=[_LOOKUP])


async def _image(model: Model) -> None:
    asked = Message("user", "What colour is this? Answer in one word.", images=(_red_square(),))
    reply = await model.generate(Request([asked]))
    _expect("red" in reply.message.text.lower(), "red", reply)


async def _pdf(model: Model) -> None:
    await _gives_the_code(model, replace(_ASK, documents=(_page(),)))


async def _pdf_result(model: Model) -> None:
    result = Message("tool", tool_call_id="other.1", documents=(_page(),))
    await _gives_the_code(model, _ASK, _CALLED, result, tools=[_LOOKUP])


async def _cache(model: Model) -> str:
    # Some models cache no prompt below 4,096 tokens.
    doors = " ".join(f"Door {number} is shut." for number in range(800))
    for _ in range(2):
        try:
            reply = await _gives_the_code(model, Message("system", f"{doors} {_FACT}"), _ASK)
        except ModelError as error:
            if error.code == "context_length_exceeded":
                raise _NotOfferedError("the context is too small to tell") from None
            raise
    if not reply.usage.cached_input_tokens:
        raise _NotOfferedError("a repeated prompt was not read from a cache")
    return f"{reply.usage.cached_input_tokens} of {reply.usage.input_tokens} tokens were read"


def _red_square(side: int = 64) -> Image:
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress((b"\0" + b"\xff\0\0" * side) * side),
        b"IEND",
    )
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return Image.from_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def _page() -> Document:
    drawing = f"BT /F 14 Tf 20 50 Td ({_FACT}) Tj ET"
    objects = (
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 100]/Contents 4 0 R"
        "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>",
        f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream",
    )
    body, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<</Size 5/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n"
    return Document.from_bytes((body + table + end).encode(), "doors.pdf")


_CHECKS: dict[str, Check] = {
    "text": _text,
    "streaming and usage": _stream,
    "a round of tools": _tools,
    "tool choice": _choice,
    "structured output": _structured,
    "tools with structured output": _tools_and_format,
    "a trimmed history": _trimmed,
    "another model's history": _foreign,
    "an image": _image,
    "a PDF": _pdf,
    "a PDF in a tool's result": _pdf_result,
    "prompt caching": _cache,
}


def model_to_check(name: str, thinking: int | None) -> Model:
    """The model with this name, with a budget for `thinking` if one is given. 0 means any amount."""
    model = resolve_model(name)
    if thinking is None:
        return model
    if not isinstance(model, Anthropic | Gemini):
        raise ModelError("--thinking is for anthropic:NAME and gemini:NAME. Leave it out.")
    return type(model)(model.name, thinking=thinking or True)


async def run_checks(model: Model, shows: bool) -> list[dict[str, str]]:
    """Run the checks, a few at once, and give their results. With `shows`, print each as it comes."""
    places = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def run(title: str, check: Check) -> dict[str, str]:
        async with places:
            try:
                outcome, detail = "ok", await check(model) or ""
            except (ModelError, _WrongReplyError, _NotOfferedError) as error:
                is_absent = isinstance(error, _NotOfferedError) or (
                    getattr(error, "code", None) == "unsupported_document"
                )
                outcome, detail = "absent" if is_absent else "failed", flattened(str(error))
        return {"check": title, "outcome": outcome, "detail": detail}

    def shown(result: dict[str, str]) -> dict[str, str]:
        if shows:
            say(
                f"{result['outcome']:<7}{result['check']}{result['detail'] and ': '}{result['detail']}"
            )
        return result

    first, *others = _CHECKS.items()
    results = [shown(await run(*first))]
    if results[0]["outcome"] == "ok":  # with a wrong key or name, the rest would only say so again
        tasks = [asyncio.create_task(run(*other)) for other in others]
        results += [shown(await task) for task in tasks]
    return results
