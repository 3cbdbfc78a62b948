"""`agentgraph approve`, `deny` and `answer`."""

import getpass
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

from typer import Argument, Option

from agentgraph.cli.advancing import Presentation
from agentgraph.cli.continuing import require_status, taken_up
from agentgraph.cli.errors import UsageError
from agentgraph.cli.inputs import read_text
from agentgraph.cli.options import (
    DEFAULT_STORE,
    DrawOption,
    JsonOption,
    ModelOption,
    RunArgument,
    StoreOption,
    TargetOption,
    TemporalOption,
)
from agentgraph.cli.questions import decision, open_question, read_answer
from agentgraph.cli.scheduling import client_for, follow
from agentgraph.cli.stores import stored_run
from agentgraph.journal.steps import Question

QuestionOption = Annotated[
    str | None,
    Option(
        "--question",
        metavar="QUESTION",
        help="The question's id, the start of it, or its key. Needed if several are open.",
    ),
]
ReasonOption = Annotated[str, Option(metavar="TEXT", help="Words for the model to read.")]
ByOption = Annotated[
    str | None, Option(metavar="NAME", help="Who answers, for the record; by default your login.")
]


def approve(
    run: RunArgument,
    question: QuestionOption = None,
    reason: ReasonOption = "",
    always: Annotated[
        bool, Option("--always", help="Also approve the tool's further calls in this run.")
    ] = False,
    by: ByOption = None,
    code: TargetOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
    temporal: TemporalOption = None,
    picture: DrawOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say yes to a paused run's question, and go on."""
    shown = Presentation(location, picture, as_json, temporal)
    _resume(run, question, lambda q: decision(q, True, reason, always), by, code, model, shown)


def deny(
    run: RunArgument,
    question: QuestionOption = None,
    reason: ReasonOption = "",
    by: ByOption = None,
    code: TargetOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
    temporal: TemporalOption = None,
    picture: DrawOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say no to a paused run's question, and go on."""
    shown = Presentation(location, picture, as_json, temporal)
    _resume(run, question, lambda q: decision(q, False, reason), by, code, model, shown)


def answer(
    run: RunArgument,
    value: Annotated[
        str,
        Argument(
            metavar="VALUE", help="JSON or plain text; @FILE reads a file and - standard input."
        ),
    ],
    question: QuestionOption = None,
    by: ByOption = None,
    code: TargetOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
    temporal: TemporalOption = None,
    picture: DrawOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a paused run's question, and go on."""
    shown = Presentation(location, picture, as_json, temporal)
    _resume(run, question, lambda q: read_answer(q, read_text(value)), by, code, model, shown)


def _resume(
    run: str,
    question_name: str | None,
    answer_to: Callable[[Question], Any],
    by: str | None,
    code: str | None,
    model: str | None,
    presentation: Presentation,
) -> NoReturn:
    with stored_run(presentation.location, run) as (store, info):
        require_status(info, presentation.location, "paused", otherwise="it takes no answer")
        paused = store.load(info.id)
        question = open_question(paused, question_name)
        answers, by = {question.id: answer_to(question)}, by or _login()
        if presentation.temporal is not None:
            client = client_for(store, presentation.temporal, code, model)
            client.answer(info.id, answers, by=by)
            follow(presentation, client, info.id, len(paused.events))
        with taken_up(info, code, model, presentation.as_json) as target:
            presentation.advance(
                target,
                lambda listen: target.resume(info.id, answers, store=store, by=by, on_event=listen),
            )


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        raise UsageError("You have no login name to record. Say who answers with --by.") from None
