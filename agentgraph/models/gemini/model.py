"""`Gemini`: Google's models, with thought signatures and PDFs."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from agentgraph.errors import ModelError
from agentgraph.models.gemini.reader import GeminiReader
from agentgraph.models.gemini.writer import GeminiWriter
from agentgraph.models.hosted.endpoint import Provider
from agentgraph.models.hosted.model import HostedModel, HostedOptions, load_sdk
from agentgraph.models.hosted.quirks import Quirk

if TYPE_CHECKING:
    from agentgraph.models.hosted.connection import Connection

GOOGLE = Provider(
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "GOOGLE_GEMINI_BASE_URL",
    "https://generativelanguage.googleapis.com",
)


class Gemini(HostedModel):
    """A model on Google's generateContent API. It needs the `gemini` extra.

    `thinking` is True to get summaries of the model's thoughts, a budget of tokens for Gemini 2.5,
    or False for no thinking. From Gemini 3 on, `reasoning_effort` says how much.
    """

    _provider = GOOGLE
    _writer_type = GeminiWriter
    _reader_type = GeminiReader

    def __init__(
        self, name: str, *, thinking: bool | int | None = None, **options: Unpack[HostedOptions]
    ) -> None:
        super().__init__(name, **options)
        if not re.fullmatch(r"[\w@:/-]+(\.[\w@:/-]+)*", name):  # it becomes part of a URL
            raise ModelError(f"{name!r} is not the name of a model. Write it as gemini-2.5-flash.")
        if not (thinking is None or (isinstance(thinking, int) and thinking >= 0)):
            raise ModelError(f"thinking is {thinking!r}. Give True, False or a budget of tokens.")
        if options.get("reasoning_effort") and not (thinking is None or thinking is True):
            raise ModelError("Gemini takes a thinking budget or a reasoning_effort. Give only one.")
        self._options = replace(self._options, thinking=thinking)

    def _url_of_client(self) -> str:
        is_vertex = getattr(self._client, "vertexai", False)
        return "https://aiplatform.googleapis.com" if is_vertex else GOOGLE.url

    def _open(self, target: object) -> "Connection":
        load_sdk("google.genai", "gemini")
        from agentgraph.models.gemini.connection import connect

        return connect(target, self._url_of_client(), self.name, self._timeout)

    def _known_quirks(self, address: str) -> set[Quirk]:
        takes_both = re.search(r"gemini-([3-9]|\d\d)", self.name)
        return set() if takes_both else {Quirk.NO_FORMAT_WITH_TOOLS}
