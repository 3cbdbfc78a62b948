"""The exceptions that agentgraph raises."""

from typing import Any


class AgentGraphError(Exception):
    """Base of every error here. `run` is the run that it stopped, if there is one."""

    run: Any = None


class GraphError(AgentGraphError):
    """A graph, a node or a tool is defined or used wrongly."""


class StateError(AgentGraphError):
    """A value is invalid, or would not come back equal from the journal."""


class StepLimitError(AgentGraphError):
    """A run used up its steps."""


class TokenLimitError(AgentGraphError):
    """A run used up its tokens, or a request cannot be made to fit its budget."""


class AnswerError(AgentGraphError):
    """An answer names no open question or has the wrong type."""


class ConflictError(AgentGraphError):
    """Someone else has the run, or its status does not allow the request."""


class DriftError(AgentGraphError):
    """The code changed in a way that a stored run cannot follow."""


class ReplayError(DriftError):
    """Today's code parts from a recorded run at `step`, in `node`. `diff` shows how."""

    def __init__(self, message: str, step: int = 0, node: str = "", diff: str = "") -> None:
        super().__init__(message)
        self.step = step
        self.node = node
        self.diff = diff


class StoreError(AgentGraphError):
    """A store cannot be read or written, or does not hold the run."""


class SchedulerError(AgentGraphError):
    """Temporal cannot be reached, or cannot be used as asked."""


class ModelError(AgentGraphError):
    """A model gave no usable reply. `status` and `code` are the server's, where it sent them."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        retryable: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retryable = retryable


class MCPError(AgentGraphError):
    """An MCP server cannot be reached, refused a call, or reported that its tool failed."""


class InDoubtError(AgentGraphError):
    """Raise this from an effect that cannot tell whether it took place, such as on a timeout.

    The error reaches the node or the model. With `pause`, the run asks a person at once instead.
    """

    pause = False

    def __init__(self, *args: object, pause: bool = False) -> None:
        super().__init__(*args)
        if pause:
            self.pause = True


class RefusedError(AgentGraphError):
    """Raise this from an effect or a tool that certainly did nothing, so that it may be tried again."""


class MCPRefusedError(MCPError, RefusedError):
    """An MCP call certainly never reached its tool."""


class FatalError(AgentGraphError):
    """Raise this from a tool to fail the run. It is never retried, and the model is not told."""


class EffectError(AgentGraphError):
    """A person chose to fail an effect that was in doubt."""


class AgentGraphWarning(UserWarning):
    """Something was cut short or dropped, and the run went on."""
