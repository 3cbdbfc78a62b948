"""Google's generateContent API. The SDK's own types, which forbid unknown fields, check each part."""

import base64
import json
import re
from itertools import pairwise

from pydantic import ValidationError

from agentgraph.models import Gemini
from tests.loopback import json_response
from tests.models.strict.api import Heard, RefusedError, StrictApi, need, pieces, schemas_in

FIELDS = {
    "contents",
    "systemInstruction",
    "tools",
    "toolConfig",
    "generationConfig",
    "safetySettings",
    "continuationToken",
}
NOT_IN_A_FORMAT = {"const", "pattern", "allOf", "minLength", "maxLength"}
STOPS = {"stop": "STOP", "length": "MAX_TOKENS", "blocked": "SAFETY"}
ROUTE = r"/v1\w*/(?:[\w/-]+/)?models/([\w.-]+):(generateContent|streamGenerateContent\?alt=sse)"


def signed(text):
    return base64.b64encode(f"signed {text} ???>>>".encode()).decode()


def having(content, name):
    return [part[name] for part in content["parts"] if name in part]


class Google(StrictApi):
    model_type, name, extra = Gemini, "gemini-3-flash-preview", "google.genai"
    settings = "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"
    string = "gemini:gemini-3-flash-preview"
    keep_alive = ": keep-alive\n\n"
    too_long = "The input token count (2000000) exceeds the maximum number of tokens allowed."

    def __init__(self, server):
        super().__init__(server)
        self.base_url = self.root

    def key_in(self, headers):
        return headers.get("x-goog-api-key") or headers.get("authorization", "")

    def bad_key(self, key):
        return self.error(400, f"API key not valid. Please pass a valid API key, not {key}.")

    def error(self, status, message, headers=None, **more):
        return json_response(
            {"error": {"code": status, "message": message, **more}}, status, headers
        )

    def streams(self, request):
        return "stream" in request.path

    def read(self, request):
        body, heard = request.json, Heard()
        need(route := re.fullmatch(ROUTE, request.path), "no such route")
        is_new = not route[1].startswith("gemini-2")
        need(body.keys() <= FIELDS, f"Unknown name {body.keys() - FIELDS}")
        self.check_types(body)
        self.read_contents(body, heard, is_new)
        functions = [
            f for tool in body.get("tools", ()) for f in tool.get("functionDeclarations", ())
        ]
        heard.tools = [function["name"] for function in functions]
        for name in heard.tools:
            need(re.fullmatch(r"[A-Za-z_][\w.:-]{0,127}", name), "Invalid function name.")
        calling = body.get("toolConfig", {}).get("functionCallingConfig", {"mode": "AUTO"})
        need(
            functions or "toolConfig" not in body,
            "Function calling config is set without functions",
        )
        heard.choice = calling["mode"].lower().replace("any", "required")
        if names := calling.get("allowedFunctionNames"):
            need(calling["mode"] != "AUTO" and set(names) <= set(heard.tools), "bad allowed names")
            heard.choice = names[0]
        config = body.get("generationConfig", {})
        heard.format = config.get("responseJsonSchema")
        is_json = config.get("responseMimeType") == "application/json"
        need(is_json or not heard.format, "A response schema needs a response mime type")
        need(
            is_new or not (is_json and functions),
            "Function calling with a mime type is unsupported",
        )
        need(not is_json or calling["mode"] != "ANY", "ANY mode with a mime type is unsupported")
        for part in schemas_in(heard.format):
            need(not part.keys() & NOT_IN_A_FORMAT, "unsupported keyword")
            need("$ref" not in part or all(k[0] == "$" for k in part), "keywords beside $ref")
        return heard

    def check_types(self, body):
        from google.genai import types

        try:
            for kind, values in (
                (types.Content, [*body["contents"], body.get("systemInstruction", {})]),
                (types.Tool, body.get("tools", ())),
                (types.ToolConfig, [body.get("toolConfig", {})]),
                (types.GenerationConfig, [body.get("generationConfig", {})]),
            ):
                for value in values:
                    kind.model_validate_json(json.dumps(value))
        except ValidationError as error:
            raise RefusedError(f"Invalid JSON payload: {error}") from None

    def read_contents(self, body, heard, is_new):
        contents = []
        for content in body["contents"]:  # The API joins a model's neighbouring turns.
            if contents and content["role"] == contents[-1]["role"] == "model":
                content = content | {"parts": contents.pop()["parts"] + content["parts"]}
            contents.append(content)
        need(contents and contents[-1]["role"] == "user", "Requests must end with a user role")
        heard.texts += having(body.get("systemInstruction", {"parts": []}), "text")
        for before, content in pairwise([{"role": None, "parts": []}, *contents]):
            need(content["role"] in ("user", "model"), "Please use a valid role: user, model")
            need(content["parts"], "contents.parts must not be empty")
            need(all(having(content, "text")), "Unable to submit an empty text parameter")
            heard.texts += having(content, "text")
            heard.files += [(f["mimeType"], f["data"]) for f in having(content, "inlineData")]
            calls, results = having(before, "functionCall"), having(content, "functionResponse")
            need(
                [(c.get("id"), c["name"]) for c in calls]
                == [(r.get("id"), r["name"]) for r in results],
                "The function response parts must match the function call parts",
            )
            need(
                len(results) in (0, len(content["parts"])),
                "Mixing function responses with other parts",
            )
            heard.results += [str(*list(result["response"].values())[:1]) for result in results]
            calling = [part for part in content["parts"] if "functionCall" in part]
            need(before["role"] == "user" or not calling, "A function call must follow a user turn")
            if calling and is_new and self.checks_signatures:
                need(
                    "thoughtSignature" in calling[0], "Function call is missing a thought_signature"
                )
            for part in content["parts"] if self.checks_signatures else ():
                if part.get("thoughtSignature") not in (None, "skip_thought_signature_validator"):
                    owner = part.get("functionCall", {}).get("name", "text")
                    given = base64.urlsafe_b64decode(part["thoughtSignature"])
                    need(given == base64.b64decode(signed(owner)), "Corrupted thought signature")
                    heard.thoughts += 1

    def write(self, request, heard, say):
        parts = [{"text": say.thinking, "thought": True}] if say.thinking else []
        parts += [{"text": piece} for piece in pieces(say.text)]
        calls = [{"functionCall": {"name": name, "args": args}} for name, args in say.calls]
        if say.thinking and calls:
            calls[0]["thoughtSignature"] = signed(say.calls[0][0])
        elif say.thinking:
            parts.append({"text": "", "thoughtSignature": signed("text")})
        counts = {"promptTokenCount": 1000, "candidatesTokenCount": 30, "thoughtsTokenCount": 20}
        usage = {"usageMetadata": counts | {"totalTokenCount": 1050}}

        def response(parts, **more):
            return {"candidates": [{"content": {"role": "model", "parts": parts}, **more}], **usage}

        ending = {"finishReason": STOPS.get(say.finish, say.finish)}
        events = [*(response([part]) for part in parts + calls), response([], **ending)]
        return response(parts + calls, **ending), events
