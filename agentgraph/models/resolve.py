"""From a string such as "openai:gpt-4.1-mini" to a model."""

from contextvars import ContextVar

from agentgraph.errors import ModelError
from agentgraph.models import ollama
from agentgraph.models.anthropic import Anthropic
from agentgraph.models.base import Model, OnText, Reply, Request
from agentgraph.models.gemini import Gemini
from agentgraph.models.local import LocalModel
from agentgraph.models.openai import DEFAULT_NAME, OPENAI
from agentgraph.models.openai_chat import OpenAIChat
from agentgraph.models.openai_responses import OpenAIResponses
from agentgraph.models.settings import setting
from agentgraph.support.secrets import redact

_MODEL = "AGENTGRAPH_MODEL"
_FORMS = (
    "anthropic:NAME, gemini:NAME, openai:NAME, openai-responses:NAME, ollama:NAME, local, local:ID "
    "or auto"
)
_KEY = OPENAI.keys[0]

# What "auto" stands for, where a caller has settled it: a stored run keeps its first model.
settled_auto: ContextVar[str | None] = ContextVar("settled_auto", default=None)


def resolve_model(model: str | Model) -> Model:
    """The model that a string names. A model is returned as it is."""
    if not isinstance(model, str):
        if isinstance(model, type):
            raise ModelError(
                f"{model.__name__} is a class, not a model. Pass {model.__name__}(...), or one of {_FORMS}."
            )
        if not isinstance(model, Model):
            raise ModelError(
                f"A {type(model).__name__} is not a model. "
                f"Pass an object with a generate method, or one of {_FORMS}."
            )
        return model
    provider, colon, name = (part.strip() for part in model.partition(":"))
    match provider:
        case "auto" if not colon:
            return resolve_model(settled_auto.get() or default_model()[0])
        case "local" if not colon:
            return LocalModel()
        case "local" if name:
            return LocalModel(name)
        case "openai" if name:
            return OpenAIChat(name)
        case "openai-responses" if name:
            return OpenAIResponses(name)
        case "anthropic" if name:
            return Anthropic(name)
        case "gemini" if name:
            return Gemini(name)
        case "ollama" if name:
            served = OpenAIChat(name, base_url=ollama.base_url())
            served.is_ollama = True
            return served
    raise ModelError(
        f"Unknown model {redact(model)!r}. Use {_FORMS}. "
        "For another OpenAI-compatible server, use OpenAIChat(NAME, base_url=...)."
    )


class AutoModel:
    """A model that looks up what "auto" stands for at each request. Bind a graph to it.

    `resolve_model("auto")` looks it up at once, which at the top of a module is once for all runs.
    """

    def __init__(self) -> None:
        self._models: dict[str, Model] = {}

    @property
    def members(self) -> tuple[Model]:
        """The model that it stands for now. Each is made once, so a local one is loaded once."""
        name = settled_auto.get() or default_model()[0]
        if name not in self._models:
            self._models[name] = resolve_model(name)
        return (self._models[name],)

    @property
    def wants_example(self) -> bool:
        """Whether that model needs `ReActAgent`'s worked example."""
        return getattr(self.members[0], "wants_example", False)

    @property
    def tokens_added_for_tools(self) -> int:
        """What that model's server adds to a request that has tools."""
        return getattr(self.members[0], "tokens_added_for_tools", 0)

    async def generate(self, request: Request, on_text: OnText | None = None) -> Reply:
        """Pass `request` to the model that "auto" stands for now."""
        return await self.members[0].generate(request, on_text=on_text)


def configured_model() -> str | None:
    """`AGENTGRAPH_MODEL` from the environment or `.env`, if it is set."""
    return setting(_MODEL) or None


def default_model() -> tuple[str, str]:
    """The model string that "auto" stands for here, and the reason in a few words."""
    configured = configured_model()
    if configured and configured != "auto":
        return configured, f"{_MODEL} is set"
    if setting(_KEY):
        return f"openai:{DEFAULT_NAME}", f"{_KEY} is set"
    return "local", f"no {_KEY} was found"
