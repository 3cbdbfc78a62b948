"""`agentgraph approve`, `deny` and `answer`."""

import getpass
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NoReturn

from typer import Argument, Option

from agentgraph.cli.continuing import Requesting
from agentgraph.cli.errors import UsageError
from agentgraph.cli.inputs import read_text
from agentgraph.cli.options import RunArgument
from agentgraph.cli.questions import decision, open_question, read_answer
from agentgraph.cli.stores import run_to_change
from agentgraph.journal.steps import Question
from agentgraph.targets.target import Target

ReasonOption = Annotated[str, Option(metavar="TEXT", help="Words for the model to read.")]


@dataclass(frozen=True, kw_only=True)
class Answering(Requesting):
    """The options of every command that answers a question."""

    question: Annotated[
        str | None,
        Option(
            "--question",
            metavar="QUESTION",
            help="The question's id, the start of it, or its key. Needed if several are open.",
        ),
    ] = None
    by: Annotated[
        str | None,
        Option(metavar="NAME", help="Who answers, for the record; by default your login."),
    ] = None

    def resume(self, run: str, answer_to: Callable[[Question], Any]) -> NoReturn:
        """Answer one question of a paused run, go on with it, and exit."""
        with run_to_change(self.location, run) as (store, info):
            self.require(info, "paused", otherwise="it takes no answer")
            question = open_question(store.load(info.id), self.question)
            answers, by = {question.id: answer_to(question)}, self.by or _login()
            here = partial(Target.resume, answers=answers, by=by)
            self.request(
                store, info, here, lambda client: client.answer(info.id, answers, by=by), "answer"
            )


def approve(
    run: RunArgument,
    reason: ReasonOption = "",
    always: Annotated[
        bool, Option("--always", help="Also approve the tool's further calls in this run.")
    ] = False,
    *,
    options: Answering,
) -> None:
    """Say yes to a paused run's question, and go on."""
    options.resume(run, lambda question: decision(question, True, reason, always))


def deny(run: RunArgument, reason: ReasonOption = "", *, options: Answering) -> None:
    """Say no to a paused run's question, and go on."""
    options.resume(run, lambda question: decision(question, False, reason))


def answer(
    run: RunArgument,
    value: Annotated[
        str,
        Argument(
            metavar="VALUE", help="JSON or plain text; @FILE reads a file and - standard input."
        ),
    ],
    *,
    options: Answering,
) -> None:
    """Answer a paused run's question, and go on."""
    options.resume(run, lambda question: read_answer(question, read_text(value)))


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        raise UsageError("You have no login name to record. Say who answers with --by.") from None
