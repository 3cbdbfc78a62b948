"""A run of an agent."""

from itertools import pairwise
from typing import Any, Generic

from typing_extensions import TypeVar

from agentgraph.agent.output import TEXT, Output
from agentgraph.agent.state import AgentState
from agentgraph.api.run import Run
from agentgraph.errors import ConflictError, StepLimitError

O_co = TypeVar("O_co", covariant=True, default=Any)


class AgentRun(Run[AgentState], Generic[O_co]):
    """A `Run` with the agent's `output`. `str()` of it is the text."""

    def __init__(self, run: Run[AgentState], output: Output, answer_only: bool) -> None:
        super().__init__(run.record, run.store, run.codec, run.is_new)
        self._output = output
        self._answer_only = answer_only or output is not TEXT

    @property
    def text(self) -> str:
        """The model's texts in this run, joined by newlines; for ReAct or a format, the last alone."""
        # From the JSON, since decoding the state would cost the whole history.
        state = self.record.top.state
        own = state["messages"][state["first"] :]
        if self._answer_only or not own:
            return state["answer"] or ""
        texts: list[str] = []
        for before, message in pairwise(own):
            if (before["role"], message["role"]) == ("assistant", "user"):
                texts = []  # a node of the user's sent that answer back
            elif message["role"] == "assistant" and message["text"].strip():
                texts.append(message["text"])
        return "\n".join(texts)

    @property
    def truncated(self) -> bool:
        """Whether it ended at `max_iterations`, so that its text is not an answer."""
        return self.status == "done" and self.record.top.state["answer"] is None

    @property
    def context_tokens(self) -> int:
        """The input tokens of the last request, as the provider counted them."""
        return self.state.window.used

    @property
    def output(self) -> O_co:
        """The text, or what `response_format` makes of it. Only a run that is done has one."""
        if self.status != "done":
            advices = {"paused": "Answer run.questions with resume", "waiting": "Use send or wait"}
            advice = advices.get(self.status, "Recover it")
            error: Exception = ConflictError(
                f"Run {self.id} is {self.status}, so it has no output. {advice}."
            )
        elif self._output is not TEXT and self.record.top.state["answer"] is None:
            error = StepLimitError(
                f"Run {self.id} reached max_iterations with no answer to parse. Raise the limit."
            )
        else:
            return self._output.parse(self.text)  # type: ignore[no-any-return]
        vars(error)["run"] = self
        raise error

    def __str__(self) -> str:
        return self.text
