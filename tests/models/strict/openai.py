"""OpenAI's two APIs. Like vLLM's and Ollama's, their format leaves no way to call a tool."""

import json
import re

from agentgraph.models import OpenAIChat, OpenAIResponses
from tests.loopback import chunk, error_response, event
from tests.models.asking import function_call, said
from tests.models.strict.api import Heard, StrictApi, need, pieces, schemas_in, signature


class OpenAI(StrictApi):
    name, extra = "gpt-4.1-mini", "openai"
    settings = "OPENAI_API_KEY", "OPENAI_BASE_URL"
    too_long = "This model's maximum context length is 128000 tokens."

    def __init__(self, server):
        super().__init__(server)
        self.base_url = server.url

    def error(self, status, message, headers=None):
        code = "context_length_exceeded" if message == self.too_long else None
        return error_response(status, message, code, headers)

    def read_settings(self, heard, functions, choice, wanted):
        for function in functions:
            schema = function["parameters"]
            need(not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}, "union at the top")
            need(
                all("items" in p for p in schemas_in(schema) if p.get("type") == "array"),
                "no items",
            )
            heard.tools.append(function["name"])
        need(functions or not choice, "tool_choice is only allowed when tools are specified")
        need(not (functions and wanted), "json mode cannot be combined with tool/function calling")
        heard.choice, heard.format = choice or "auto", wanted

    def read_content(self, content, heard):
        for part in [{"text": content}] if isinstance(content, str) else content or ():
            file = part.get("file", part)
            url = file.get("file_data") or part.get("image_url")
            need(file.get("filename") or "file_data" not in file, "Missing required: filename")
            if url := (url["url"] if isinstance(url, dict) else url):
                heard.files.append(re.fullmatch("data:(.*);base64,(.*)", url).groups())
            else:
                heard.texts.append(part["text"])

    def read_call(self, function, call_id, waiting):
        need(re.fullmatch("[a-zA-Z0-9_-]+", function["name"]), "Invalid name")
        need(isinstance(json.loads(function["arguments"]), dict), "Invalid arguments")
        waiting.add(call_id)

    def read_result(self, content, call_id, waiting, heard):
        need(call_id in waiting, "No tool call found for this result")
        waiting.remove(call_id)
        heard.results.append(content if isinstance(content, str) else content[0].get("text", ""))
        self.read_content(content, heard)


class Chat(OpenAI):
    """Its thinking is Claude's, as OpenRouter passes it on."""

    model_type, string = OpenAIChat, "openai:gpt-4.1-mini"
    keep_alive = event(chunk(content=""))

    def read(self, request):
        body, heard, waiting = request.json, Heard(), set()
        for place, message in enumerate(body["messages"]):
            if message["role"] == "tool":
                need(isinstance(message["content"], str), "A tool message can hold only text")
                self.read_result(message["content"], message["tool_call_id"], waiting, heard)
                continue
            need(not waiting, "tool_calls must be followed by tool messages")
            self.read_content(message["content"], heard)
            for call in message.get("tool_calls", ()):
                self.read_call(call["function"], call["id"], waiting)
            for detail in message.get("reasoning_details", ()):
                expected = signature(body.get("tools"), body["messages"][:place])
                need(detail["signature"] == expected, "Invalid `signature` in `thinking` block")
                heard.thoughts += 1
        need(not waiting, "tool_calls must be followed by tool messages")
        choice = body.get("tool_choice")
        self.read_settings(
            heard,
            [tool["function"] for tool in body.get("tools", ())],
            choice["function"]["name"] if isinstance(choice, dict) else choice,
            body.get("response_format", {}).get("json_schema", {}).get("schema"),
        )
        return heard

    def write(self, request, heard, say):
        fields = {}
        if say.thinking:
            signed = signature(request.json.get("tools"), request.json["messages"])
            detail = {"type": "reasoning.text", "text": say.thinking, "signature": signed}
            fields["reasoning_details"] = [detail]
        calls = [
            {
                "index": i,
                "id": f"functions.{name}:{i}",
                "function": {"name": name, "arguments": json.dumps(a)},
            }
            for i, (name, a) in enumerate(say.calls)
        ]
        finish = {"blocked": "content_filter"}.get(say.finish, say.finish)
        usage = {"prompt_tokens": 1000, "completion_tokens": 50}
        message = {"content": say.text, "tool_calls": calls, **fields}
        events = [chunk(**fields), *(chunk(content=piece) for piece in pieces(say.text))]
        events += [chunk(tool_calls=calls), chunk(finish) | {"usage": usage}, "[DONE]"]
        return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}, events


class Responses(OpenAI):
    model_type, string = OpenAIResponses, "openai-responses:gpt-4.1-mini"
    keep_alive = event({"type": "keepalive"})

    def read(self, request):
        body, heard, waiting = request.json, Heard(), set()
        for item, following in zip(body["input"], [*body["input"][1:], {}], strict=True):
            match item.get("type"):
                case "reasoning":
                    need(
                        following.get("id") == item["encrypted_content"],
                        "reasoning without its item",
                    )
                    heard.thoughts += 1
                case "function_call":
                    self.read_call(item, item["call_id"], waiting)
                case "function_call_output":
                    self.read_result(item["output"], item["call_id"], waiting, heard)
                case _:
                    need(not waiting, "No tool output found for function call")
                    self.read_content(item["content"], heard)
        need(not waiting, "No tool output found for function call")
        choice = body.get("tool_choice")
        choice = choice["name"] if isinstance(choice, dict) else choice
        wanted = body.get("text", {}).get("format", {}).get("schema")
        self.read_settings(heard, body.get("tools", ()), choice, wanted)
        return heard

    def write(self, request, heard, say):
        items = [said(say.text, id=self.new_id("msg_"))] if say.text else []
        for name, arguments in say.calls:
            ids = self.new_id("call_"), self.new_id("fc_")
            items.append(function_call(name, ids[0], json.dumps(arguments), id=ids[1]))
        if say.thinking:
            summary = [{"type": "summary_text", "text": say.thinking}]
            thought = {"type": "reasoning", "summary": summary, "encrypted_content": items[0]["id"]}
            items.insert(0, thought)
        reason = {"length": "max_output_tokens", "blocked": "content_filter"}.get(say.finish)
        status = "incomplete" if reason else "completed"
        whole = {"status": status, "output": items, "incomplete_details": {"reason": reason}}
        whole["usage"] = {"input_tokens": 1000, "output_tokens": 50}
        events = [{"type": "response.output_text.delta", "delta": p} for p in pieces(say.text)]
        return whole, [*events, {"type": f"response.{status}", "response": whole}]
