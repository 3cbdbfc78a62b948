"""Which question is meant, what kind of answer it takes, and how typed text becomes one."""

import json
from typing import Any

from agentgraph import Run
from agentgraph.cli.options import parse_json
from agentgraph.cli.output import UsageError, warn
from agentgraph.journal.steps import Question
from agentgraph.state.schema import violation
from agentgraph.view.conversation import is_approval
from agentgraph.view.status import question_state

_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "yes or no",
    "null": "null",
}


def _options(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The alternatives in a schema, each followed to its definition."""
    known = schema.get("$defs", {})
    options = schema.get("anyOf", [schema])
    return [known.get(option.get("$ref", "").rpartition("/")[2], option) for option in options]


def takes_decision(question: Question) -> bool:
    """Whether a `Decision` answers it, and so can carry a reason."""
    fields = {"approved", "permanent", "reason"}
    return any(set(option.get("properties", ())) == fields for option in _options(question.schema))


def may_be_permanent(question: Question) -> bool:
    """Whether one approval may cover all further calls of the tool."""
    return is_approval(question) and question.about.get("requires_approval") == "once"


def is_yes_or_no(question: Question) -> bool:
    """Whether `approve` and `deny` may answer it."""
    types = [option.get("type") for option in _options(question.schema)]
    is_bool = "boolean" in types and all(kind in ("boolean", "null") for kind in types)
    return is_bool or takes_decision(question)


def wanted(question: Question) -> str:
    """The answers that a question takes, in words where there are any."""
    words: list[str] = []
    for option in _options(question.schema):
        if "enum" in option:
            words += (json.dumps(value, ensure_ascii=False) for value in option["enum"])
        elif option.keys() == {"type"} and str(option["type"]) in _TYPES:
            words.append(_TYPES[option["type"]])
        else:
            return f"JSON that fits {json.dumps(question.schema, ensure_ascii=False)}"
    return " or ".join(words)


def read_answer(question: Question, text: str) -> Any:
    """The first reading of `text` that fits the question: as JSON, as yes or no, or as it stands."""
    readings: list[Any] = []
    try:
        readings.append(parse_json(text))
    except ValueError as error:
        if text.lstrip().startswith(("{", "[")) and violation(question.schema, text):
            raise UsageError(f"The answer is not JSON: {error}. Mind the shell's quotes.") from None
    if is_yes_or_no(question) and (word := text.strip().lower()) in _YES_OR_NO:
        readings.append(_YES_OR_NO[word])
    readings.append(text)
    fitting = (value for value in readings if not violation(question.schema, value))
    return next(fitting, readings[0])  # if none fits, the engine says why


def decision(question: Question, approved: bool, reason: str, always: bool = False) -> Any:
    """The answer that approves or denies."""
    if not is_yes_or_no(question):
        takes = 'retry, fail or {"result": ...}' if question.in_doubt else wanted(question)
        raise UsageError(
            f"The question {question.key!r} is no yes or no question. "
            f"Use agentgraph answer with {takes}."
        )
    if always and not may_be_permanent(question):
        raise UsageError(
            f"The question {question.key!r} must be approved each time. Leave out --always, "
            'which is for tools with requires_approval="once".'
        )
    if takes_decision(question):
        return {"approved": approved, "permanent": always, "reason": reason}
    if reason:
        warn(f"The question {question.key!r} takes only yes or no, so --reason is dropped.")
    return approved


def find_question(run: Run[Any], name: str | None) -> Question | None:
    """The question that an id, the start of one, or a key names; with no name, the only open one.

    If no open question fits, this gives a withdrawn, expired or answered one, so that the refusal can say
    so. It gives None for a run that is not paused and has no such question.
    """
    asked = [q for q in run.record.questions.values() if q.is_for_a_person]
    if name is None:
        found, latest = run.questions, asked[-1:]
    else:
        # A busy run has no `questions`, but one that is named may be waiting for it to pause.
        pending = run.questions or [q for q in asked if question_state(run.record, q) == "open"]
        found, latest = _named(pending, name), _named(asked, name)[-1:]
    found = found or [q for q in latest if q.lost_race or q.expired or (name and q.answered)]
    if len(found) == 1:
        return found[0]
    if run.status != "paused":
        return None
    listed = ", ".join(f"{question.id} ({question.key})" for question in found or run.questions)
    problem = f"{len(found)} open questions" if found else f"no open question {name!r}"
    raise UsageError(f"Run {run.id} has {problem}. Name one with --question: {listed}.")


def _named(questions: list[Question], name: str) -> list[Question]:
    exact = [question for question in questions if name in (question.id, question.key)]
    return exact or [question for question in questions if name and question.id.startswith(name)]


def read_event(run: Run[Any], name: str, text: str) -> Any:
    """An event's value: by its type if the run waits for it, and else as JSON or as plain text."""
    for question in run.waits:
        if question.event == name:
            return read_answer(question, text)
    try:
        return parse_json(text)
    except ValueError as error:
        if text.lstrip().startswith(("{", "[")):
            raise UsageError(f"The event is not JSON: {error}. Mind the shell's quotes.") from None
        return text
