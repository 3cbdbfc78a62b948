"""What the two OpenAI models share."""

import re
from typing import TYPE_CHECKING, Unpack

from agentgraph.models.hosted.endpoint import Provider
from agentgraph.models.hosted.model import HostedModel, HostedOptions
from agentgraph.models.hosted.quirks import Quirk

if TYPE_CHECKING:
    from agentgraph.models.hosted.connection import Connection

DEFAULT_NAME = "gpt-4.1-mini"
OPENAI = Provider(
    ("OPENAI_API_KEY",), "OPENAI_BASE_URL", "https://api.openai.com/v1", follows_redirects=True
)
_MISTRAL = re.compile(r"(mi[sx]|mini|magi|dev|code)s?tral|pixtral", re.I)


class OpenAIModel(HostedModel):
    """A model on OpenAI's own server, or on one of the many that copy its API."""

    _provider = OPENAI

    def __init__(self, name: str = DEFAULT_NAME, **options: Unpack[HostedOptions]) -> None:
        super().__init__(name, **options)

    def _open(self, target: object) -> "Connection":
        import openai

        from agentgraph.models.hosted.stainless import connect

        return connect(openai, target, self._writer_type.path, self._timeout)

    def _known_quirks(self, address: str) -> set[Quirk]:
        quirks: set[Quirk] = set()
        if address.startswith("https://api.openai.com/"):
            return {Quirk.NEEDS_MAX_COMPLETION_TOKENS}
        if not self.host.endswith(".openai.azure.com"):
            quirks.add(Quirk.NO_FORMAT_WITH_TOOLS)
        if _MISTRAL.search(f"{address} {self.name}"):
            quirks |= {Quirk.NO_USER_AFTER_TOOL, Quirk.SHORT_CALL_IDS}
        return quirks
