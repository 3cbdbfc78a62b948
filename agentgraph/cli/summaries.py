"""A run as JSON for scripts, and what a person can do with it next."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from textwrap import indent
from typing import Any

from agentgraph import Run
from agentgraph.cli.output import flattened, note, readable_json, say, say_in_full
from agentgraph.cli.questions import is_approval, is_yes_or_no, may_be_permanent, wanted
from agentgraph.cli.stores import command_line
from agentgraph.journal.steps import Question
from agentgraph.journal.summary import problem_of
from agentgraph.journal.usage import dollars
from agentgraph.view.status import awaited, race_lines
from agentgraph.view.wording import counted


def headline(run: Run[Any], status: str) -> str:
    """Such as `Run 1f2e… paused at review: 1 step`."""
    where = f" at {run.current.node}" if run.current else ""
    tokens = (
        f", {counted(run.usage.total_tokens, 'token')}, {dollars(run.cost)}"
        if run.usage.total_tokens
        else ""
    )
    amiss = f". {problem}" if status == "done" and (problem := problem_of(run.record)) else ""
    return flattened(
        f"Run {run.id} {status}{where}: {counted(len(run.steps), 'step')}{tokens}{amiss}"
    )


def run_json(run: Run[Any], status: str) -> dict[str, Any]:
    """What every command that shows or advances a run prints with `--json`."""
    return {
        "id": run.id,
        "graph": run.record.top.shape.name,
        "status": status,
        "node": run.current and run.current.node,
        "path": run.path,
        "state": run.record.top.state,
        "questions": [question_json(question) for question in run.questions],
        "waits": [
            question_json(question) for question in run.waits if not question.is_for_a_person
        ],
        "wakes_at": run.wakes_at,
        "key": run.key,
        "thread": run.thread,
        "tags": run.tags,
        "in_doubt": [{"key": e.key, "arguments": e.arguments} for e in run.in_doubt],
        "passed_over": [{"event": name, "reason": reason} for name, reason in run.passed_over],
        "error": run.error and {"type": run.error.name, "message": run.error.message},
        "usage": asdict(run.usage),
        "cost": None if run.cost is None else str(run.cost),
        "parent": run.parent and run.parent.id,
    }


def question_json(question: Question) -> dict[str, Any]:
    """A question, with all that it takes to answer it, and any answer that it has."""
    names: tuple[str, ...] = ("id", "key", "node", "prompt", "about", "schema", "in_doubt")
    names += ("answer", "answered_at", "answered_by", "waits_for", "event", "deadline", "expired")
    names += ("races", "lost_race")
    return {name: getattr(question, name) for name in names}


def offer_next_moves(run: Run[Any], status: str, location: str, via: Sequence[str] = ()) -> None:
    """Print a run's open questions, and the commands that take it further, each ending with `via`."""
    can_go_on = run.store.backend.durable
    for line in race_lines(run.record).values():
        say(f"Waiting for {line}")
    for question in run.questions:
        say_in_full("\n".join(_question_lines(question)))
        # Always by the question's id, so that a command run twice never answers the next question.
        named = [run.id, "--question", question.id]
        for verb, *words in _answers(question) if can_go_on else ():
            say("  " + command_line(location, verb, *named, *words, *via))
    for question in (question for question in run.waits if not question.is_for_a_person):
        if not question.races:
            say(f"Waiting {' '.join(awaited(question))}")
        if question.event and can_go_on:
            say("  " + command_line(location, "send", run.id, question.event, "VALUE", *via))
    if run.wakes_at and can_go_on and not via:
        note(f"A worker wakes it, or: {command_line(location, 'wait', run.id)}")
    if status in ("crashed", "failed", "cancelled") and can_go_on:
        note(f"To go on with it: {command_line(location, 'recover', run.id, *via)}")


def _question_lines(question: Question) -> Iterator[str]:
    yield flattened(f"Question {question.id} ({question.key}): {question.prompt}")
    if question.about is not None:
        about = question.about["arguments"] if is_approval(question) else question.about
        yield indent(readable_json(about), "    ")
    yield from (f"    It is open {until}." for until in awaited(question))
    if not (is_yes_or_no(question) or question.in_doubt or question.waits_for == "breakpoint"):
        yield f"    The answer is {wanted(question)}."


def _answers(question: Question) -> list[list[str]]:
    if question.in_doubt:
        return [["answer", word] for word in ("retry", '{"result": VALUE}', "fail")]
    if question.waits_for == "breakpoint":
        return [["answer", "true"], ["answer", '{"FIELD": VALUE}']]
    if not is_yes_or_no(question):
        return [["answer", "VALUE"]]
    always = [["approve", "--always"]] if may_be_permanent(question) else []
    return [["approve"], *always, ["deny"]]
