"""Anthropic's Messages API, with its prompt cache and with thinking bound to the conversation."""

import json
import re
from itertools import pairwise

from agentgraph.models import Anthropic
from tests.loopback import event, json_response
from tests.models.strict.api import Heard, StrictApi, need, pieces, schemas_in, signature

FIELDS = {"model", "max_tokens", "messages", "system", "tools", "tool_choice", "stream", "thinking"}
FIELDS |= {"cache_control", "output_config", "stop_sequences", "metadata"}
# The kinds of thinking that each model takes, and the models that take no forced call.
THINKING = dict.fromkeys(["haiku-4-5", "sonnet-4-5", "opus-4-1", "opus-4-5"], "enabled disabled")
THINKING |= dict.fromkeys(["sonnet-4-6", "opus-4-6"], "enabled adaptive disabled")
THINKING |= dict.fromkeys(["opus-4-7", "opus-5", "sonnet-5", "haiku-5-5"], "adaptive disabled")
THINKING |= dict.fromkeys(["opus-5-5", "opus-5-6", "sonnet-5-6", "fable-5-2"], "adaptive")
THINKING |= {"sonnet-5-5": "adaptive between_tools"}
UNFORCED = {"opus-5-5", "opus-5-6", "sonnet-5-5", "sonnet-5-6", "fable-5-2"}
NOT_IN_A_FORMAT = {
    "minimum",
    "maximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "maxItems",
    "oneOf",
}
STOPS = {"stop": "end_turn", "length": "max_tokens", "blocked": "refusal"}
ERRORS = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}
ERRORS |= {429: "rate_limit_error", 500: "api_error", 529: "overloaded_error"}


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def of_type(message, kind):
    return [block for block in blocks_of(message["content"]) if block["type"] == kind]


def unmarked(blocks):
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]


class Claude(StrictApi):
    model_type, name, extra = Anthropic, "claude-sonnet-4-5", "anthropic"
    settings = "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"
    string = "anthropic:claude-sonnet-4-5"
    keep_alive = event({"type": "ping"})
    too_long = "prompt is too long: 250000 tokens > 200000 maximum"

    def __init__(self, server):
        super().__init__(server)
        self.base_url = self.root
        self.cache = set()
        self.plays = None  # which model it is, whatever the request names

    def key_in(self, headers):
        return headers.get("authorization") or headers.get("x-api-key", "")

    def error(self, status, message, headers=None):
        error = {"type": ERRORS.get(status, "api_error"), "message": message}
        return json_response({"type": "error", "error": error}, status, headers)

    def read(self, request):
        body, heard = request.json, Heard()
        need(request.path == "/v1/messages", "no such route")
        need(request.headers.get("anthropic-version"), "anthropic-version: header is required")
        need(body.keys() <= FIELDS, f"{body.keys() - FIELDS}: Extra inputs are not permitted")
        need(body.get("max_tokens"), "max_tokens: Field required")
        need(body["max_tokens"] <= 21_333 or body.get("stream"), "Streaming is required")
        need(request.body.count(b'"cache_control"') <= 4, "A maximum of 4 blocks may be marked")
        self.read_tools(body, heard)
        self.read_messages(body, heard)
        self.read_thinking(body, heard)
        if wanted := body.get("output_config", {}).get("format"):
            heard.format = wanted["schema"]
            for part in schemas_in(heard.format):
                need(not part.keys() & NOT_IN_A_FORMAT, "output_config.format.schema: unsupported")
                is_closed = part.get("additionalProperties") is False
                need(part.get("type") != "object" or is_closed, "output_config.format.schema: open")
        return heard

    def read_tools(self, body, heard):
        for tool in body.get("tools", ()):
            need(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]), "tools: bad name")
            schema = tool.get("input_schema", {"type": "object"})
            need(schema.get("type") == "object", "input_schema.type: Field required")
            need(not schema.keys() & {"oneOf", "allOf", "anyOf"}, "input_schema: union at the top")
            for key in schema.get("properties", ()):
                need(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), "Property keys should match")
            heard.tools.append(tool["name"])
        choice = body.get("tool_choice", {"type": "auto"})
        need(heard.tools or "tool_choice" not in body, "tool_choice may only be given with tools")
        heard.choice = choice.get("name") or choice["type"].replace("any", "required")

    def read_messages(self, body, heard):
        messages, ids = body.get("messages"), []
        need(messages and messages[0]["role"] == "user", "messages: the first must be the user's")
        need(messages[-1]["role"] != "assistant", "This model does not support prefill")
        self.read_blocks(blocks_of(body.get("system", [])), heard)
        for before, message in pairwise([{"content": []}, *messages]):
            blocks = blocks_of(message["content"])
            need(message["role"] in ("user", "assistant") or not self.checks_signatures, "bad role")
            need(blocks, "messages: all messages must have non-empty content")
            self.read_blocks(blocks, heard)
            called = [call["id"] for call in of_type(before, "tool_use")]
            answered = [result["tool_use_id"] for result in of_type(message, "tool_result")]
            need(sorted(called) == sorted(answered), "tool_use ids without tool_result blocks")
            need(all(b["type"] == "tool_result" for b in blocks[: len(called)]), "results go first")
            ids += called
        need(len(set(ids)) == len(ids), "tool_use ids must be unique")
        need(heard.tools or not ids, "Requests with tool_use blocks must define tools")

    def read_blocks(self, blocks, heard):
        for block in blocks:
            match block["type"]:
                case "text":
                    need(block["text"].strip(), "text content blocks must contain non-whitespace")
                    heard.texts.append(block["text"])
                case "tool_use":
                    need(re.fullmatch("[a-zA-Z0-9_-]+", block["id"]), "tool_use.id: bad pattern")
                    need(isinstance(block["input"], dict), "tool_use.input: must be a dictionary")
                case "tool_result":
                    inside = blocks_of(block.get("content", []))
                    need(inside or not block.get("is_error"), "an error's content cannot be empty")
                    heard.results.append("".join(part.get("text", "") for part in inside))
                    self.read_blocks(inside, heard)
                case "image" | "document":
                    source = block["source"]
                    need(not source.get("data", "").startswith("data:"), "invalid base64 data")
                    if source["type"] == "text":
                        heard.texts.append(source["data"])
                    else:
                        heard.files.append((source.get("media_type"), source.get("data")))

    def read_thinking(self, body, heard):
        messages, thinking = body["messages"], body.get("thinking", {})
        for place, message in enumerate(messages):
            for block in of_type(message, "thinking"):
                heard.thoughts += 1
                is_valid = block["signature"] == self.signed(body, place, block["thinking"])
                need(
                    is_valid or not self.checks_signatures,
                    "Invalid `signature` in `thinking` block",
                )
        model = self.plays or body["model"].removeprefix("claude-")
        kinds, kind = THINKING.get(model), thinking.get("type")
        if kinds and kind and kind not in kinds:
            need(kind != "adaptive", "adaptive thinking is not supported on this model")
            is_off = kind == "disabled" and "between_tools" in kinds
            need(not is_off, 'To turn thinking off, send "thinking": {"type": "between_tools"}')
            need(False, f'"thinking.type.{kind}" is not supported for this model.')
        need(model not in UNFORCED or heard.choice in ("auto", "none"), "tool_choice: unsupported")
        if kind == "enabled":
            need(1024 <= thinking["budget_tokens"] < body["max_tokens"], "bad budget_tokens")
            need(
                heard.choice in ("auto", "none"),
                "Thinking may not be enabled when tool_choice forces",
            )
            place = len(messages) - 1
            while of_type(messages[place], "tool_result"):
                place -= 2
            for opening in messages[place + 1 : place + 2]:
                need("thinking" in opening["content"][0]["type"], "Expected `thinking`")

    def start(self, body, messages):
        system = unmarked(blocks_of(body.get("system", [])))
        return signature(body.get("tools"), system, body["messages"][:messages])

    def signed(self, body, place, thought):
        return signature(self.start(body, place), thought)

    def write(self, request, heard, say):
        body, blocks = request.json, []
        count = len(body["messages"])
        heard.cached = max(
            (n for n in range(1, count + 1) if self.start(body, n) in self.cache), default=0
        )
        usage = {"input_tokens": 1000, "output_tokens": 50}
        if "cache_control" in body:
            self.cache.add(self.start(body, count))
            read = 600 if heard.cached else 0
            usage = usage | {"input_tokens": 100, "cache_read_input_tokens": read}
            usage["cache_creation_input_tokens"] = 900 - read
            lifetime = body["cache_control"].get("ttl", "5m")
            usage["cache_creation"] = {f"ephemeral_{lifetime}_input_tokens": 900 - read}
        if say.thinking:
            signed = self.signed(body, count, say.thinking)
            blocks.append({"type": "thinking", "thinking": say.thinking, "signature": signed})
        blocks += [{"type": "text", "text": say.text}] if say.text else []
        for name, arguments in say.calls:
            call_id = self.new_id("toolu_")
            blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
        stop = (
            "tool_use" if say.calls and say.finish == "stop" else STOPS.get(say.finish, say.finish)
        )
        whole = {"type": "message", "content": blocks, "stop_reason": stop, "usage": usage}
        return whole, list(events_of(whole))


def events_of(whole):
    usage = whole["usage"]
    yield {
        "type": "message_start",
        "message": {"content": [], "usage": usage | {"output_tokens": 1}},
    }
    yield {"type": "ping"}
    for index, block in enumerate(whole["content"]):
        growing = {name: block[name] for name in ("text", "thinking", "signature") if name in block}
        start = block | dict.fromkeys(growing, "")
        if "input" in block:
            start["input"], growing = {}, {"partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for name, text in growing.items():
            for piece in pieces(text):
                yield {"type": "content_block_delta", "index": index, "delta": {name: piece}}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": whole["stop_reason"]}
    yield {
        "type": "message_delta",
        "delta": ending,
        "usage": {"output_tokens": usage["output_tokens"]},
    }
    yield {"type": "message_stop"}
