"""Stand-ins for providers' APIs that refuse what the real ones are documented to refuse.

They are no language models. Each plays a script of `Say`s in its provider's own format.
"""

import hashlib
import json
from collections import deque
from dataclasses import dataclass, field

from tests.loopback import Response, event, json_response
from tests.models.asking import ONCE

KEY = "the-key-of-this-test"


@dataclass
class Say:
    """A reply. `calls` are pairs of a name and its arguments."""

    text: str = ""
    calls: tuple = ()
    thinking: str = ""
    finish: str = "stop"


@dataclass
class Heard:
    """What a request gave the model, whatever its format."""

    texts: list = field(default_factory=list)
    results: list = field(default_factory=list)
    files: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    choice: str = "auto"
    format: object = None
    thoughts: int = 0
    cached: int = 0

    @property
    def text(self):
        return "\n".join(self.texts)


class RefusedError(Exception):
    pass


def need(holds, complaint):
    if not holds:
        raise RefusedError(complaint)


def signature(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def schemas_in(schema):
    if isinstance(schema, dict):
        yield schema
        maps = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
        lists = [p for k in ("anyOf", "oneOf", "allOf", "prefixItems") for p in schema.get(k, ())]
        for part in [*maps, *lists, schema.get("items"), schema.get("additionalProperties")]:
            yield from schemas_in(part)


def pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def sse(events):
    return Response(list(map(event, events)), content_type="text/event-stream")


class StrictApi:
    """Answers for a `Loopback`. A line of its script is a `Say`, or a function from `Heard` to one.

    Each reply has 1,000 input tokens, and 50 output tokens of which 20 are thinking.
    """

    checks_signatures = True

    def __init__(self, server):
        self.server, server.then = server, self
        self.root = server.url.removesuffix("/v1")
        self.script = deque()
        self.otherwise = Say("ok")
        self.heard = []
        self.refusals = []
        self.calls_made = 0

    def model(self, name=None, **options):
        usual = {"base_url": self.base_url, "api_key": KEY, "retry": ONCE}
        return self.model_type(name or self.name, **(usual | options))

    def play(self, *lines):
        self.script.extend(lines)

    def __call__(self, request):
        if KEY not in self.key_in(request.headers):
            return self.bad_key(self.key_in(request.headers))
        try:
            heard = self.read(request)
        except RefusedError as refusal:
            self.refusals.append(str(refusal))
            return self.error(400, str(refusal))
        self.heard.append(heard)
        say = self.script.popleft() if self.script else self.otherwise
        whole, events = self.write(request, heard, say(heard) if callable(say) else say)
        return sse(events) if self.streams(request) else json_response(whole)

    def key_in(self, headers):
        return headers.get("authorization", "")

    def bad_key(self, key):
        return self.error(401, f"Invalid key {key}")

    def streams(self, request):
        return request.json.get("stream")

    def new_id(self, prefix):
        self.calls_made += 1
        return f"{prefix}{self.calls_made}"
