"""A run as plain text: the table of its steps, and the traceback of its failure."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Scope, Step
from agentgraph.state.patch import Change
from agentgraph.support.times import as_utc
from agentgraph.view.conversation import (
    ArgumentReader,
    Refusal,
    is_message,
    is_node_tool,
    kind_of,
    refusals_in,
    reply_of,
    ruling_of,
    shown_effects,
    tool_text,
)
from agentgraph.view.status import (
    NO_STANDINGS,
    SETTLED,
    Standings,
    Statuses,
    focus_of,
    question_status,
    race_result,
    shown_tags,
    tries_of,
    unused_events,
)
from agentgraph.view.wording import counted, duration, json_line, one_line, place, some

_HEADINGS = ("step", "node", "edge", "time", "tokens")
_MOST_CHILDREN = 5
_MOST_MEMBERS = 10
_INDENT = " " * 6
_EFFECT_VERBS = {
    "not finished": "has not finished",
    "to run again": "is to run again",
    "in doubt": "is in doubt",
    "refused": "was refused",
    "cancelled": "was cancelled",
}


def step_table(record: Record, standings: Standings = NO_STANDINGS) -> str:
    """Every step of a run and of its children, then its status. Long values are cut."""
    start, statuses = record.start, Statuses(record, standings)
    heading = [f"Run {record.id} of {record.top.shape.name}"]
    if parent := start.parent:
        is_fork = parent.relation == "fork"
        heading.append(
            f"{f'forked from step {parent.step} of' if is_fork else 'after'} {parent.id}"
        )
    if start.key:
        heading.append(f"key={start.key}")
    heading += (f"{name}={value}" for name, value in shown_tags(start.tags).items())
    lines = [*_Table(statuses).scope(record.top), *unused_events(record, most=12)]
    return "\n".join([one_line(", ".join(heading), 400), *lines, str(statuses)])


class _Table:
    """Writes a row for each step, and beneath it a line for each thing that the step did."""

    def __init__(self, statuses: Statuses) -> None:
        self._statuses = statuses
        self._arguments = ArgumentReader()

    def scope(self, scope: Scope) -> Iterator[str]:
        rows = [self._row(scope, step) for step in scope.visits]
        refusals = refusals_in(scope)
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
        if not scope.number:
            yield _aligned(_HEADINGS, widths)
        for step, row in zip(scope.visits, rows, strict=True):
            yield _aligned(row, widths)
            yield from (_INDENT + line for line in self._details(step, refusals.get(step, [])))

    def _row(self, scope: Scope, step: Step) -> tuple[str, ...]:
        if step is scope.current:
            edge = f"({self._statuses[scope]})"
        else:
            edge = f"{step.edge or ''} -> {step.target or 'END'}".strip()
        name, time = one_line(step.node, 60), duration(self._statuses.seconds(step))
        tokens = step.usage.total_tokens
        return str(step.index), name, one_line(edge, 80), time, f"{tokens:,}" if tokens else ""

    def _details(self, step: Step, refusals: list[Refusal]) -> Iterator[str]:
        yield from some([self._effect(effect) for effect in shown_effects(step)], "effect")
        yield from some([_question(self._statuses.record, q) for q in step.questions], "question")
        yield from some([race_result(race) for race in step.races], "race")
        rejected = [f"{r.status} {r.name}({r.arguments[:60]}): {r.reason}" for r in refusals]
        yield from some([one_line(line, 200) for line in rejected], "rejected call")
        attempts = [f"attempt {n} raised {e}" for n, e in enumerate(step.failures, 1)]
        yield from some([one_line(line, 200) for line in attempts], "attempt")
        yield from self._children(step)
        if step.error:
            yield one_line(f"raised {step.error}", 200)
        yield from some([_change(change) for change in step.patch], "change")

    def _children(self, step: Step) -> Iterator[str]:
        shown = children = step.children
        if len(children) > _MOST_CHILDREN:
            rank = {"failed": 0, "no answer": 1, "done": 3}
            shown = sorted(children, key=lambda c: rank.get(self._statuses[c], 2))[:_MOST_CHILDREN]
        for child in shown:
            if is_node_tool(child):
                yield f"tool {one_line(child.key, 60)} {json_line(child.state['arguments'])}, as a node"
            else:
                yield one_line(f"child {child.key}: {child.shape.name}", 200)
            yield from self.scope(child)
        if hidden := len(children) - len(shown):
            yield f"and {counted(hidden, 'more call')}"

    def _effect(self, effect: Effect) -> str:
        if ruling := ruling_of(effect):
            return f"rule {one_line(ruling, 200)}"
        arguments = self._arguments.read(effect)
        kind = kind_of(effect, arguments)
        line = kind if effect.key == kind == "model" else f"{kind} {one_line(effect.key, 60)}"
        if kind != "model":
            line += f" {json_line(arguments['arguments'] if kind == 'tool' else arguments)}"
        if (tries := tries_of(effect)) > 1:
            line += f" ({tries} tries)"
        if effect.lost_race:
            line += " (lost the race)"
        if (status := self._statuses.of_effect(effect)) == SETTLED:
            line += f" ({status})"
        elif status != "done":
            line += f" {_EFFECT_VERBS.get(status, status)}"
            if effect.errors and effect.status != "started":
                line += " " if status == "raised" else ": "
                line += one_line(str(effect.errors[-1]), 200)
            return line
        if kind == "model" and (reply := reply_of(effect)):
            said = [json_line(reply["text"])] if reply["text"] else []
            calls = (f"{c['name']}({c['arguments']})" for c in reply["tool_calls"])
            return f"{line} -> {one_line(' '.join([*said, *calls]), 200)}"
        return f"{line} -> {json_line(tool_text(effect) if kind == 'tool' else effect.result)}"


def _question(record: Record, question: Question) -> str:
    if question.is_for_a_person:
        line = f"question {one_line(question.id, 60)} {json_line(question.prompt)}"
    else:
        line = f"{'event' if question.event else 'timer'} {one_line(question.event or question.key, 60)}"
    status = question_status(record, question)
    if status in ("withdrawn", "not waited for", "cancelled"):
        return f"{line} was {status}"
    until = "" if question.deadline is None else as_utc(question.deadline)
    if question.expired:
        return f"{line} {'ended' if question.waits_for == 'clock' else 'missed its deadline'} at {until}"
    if status in ("expired", "overdue"):
        return f"{line} {'expired at' if status == 'expired' else 'is overdue since'} {until}"
    if not question.answered:
        return f"{line} is {'open' if status == 'open' else 'awaited'}{until and f' until {until}'}"
    by = f" by {one_line(question.answered_by, 60)}" if question.answered_by else ""
    return f"{line} -> {json_line(question.answer)}{by}"


def _change(change: Change) -> str:
    """One edit of a patch, as the Python statement that would make it."""
    where, value = place(change["path"]), json_line(_briefly(change.get("value")))
    match change["op"]:
        case "set":
            return f"{where} = {value}"
        case "append":
            return f"{where} += {value}"
        case "splice":
            return f"{where}[{change['start']}:{change['stop']}] = {value}"
        case "remove":
            return f"del {where}"


def _briefly(value: Any) -> Any:
    """`value` with the empty parts of its messages left out."""
    if isinstance(value, list):
        return [_briefly(item) for item in value]
    return {name: part for name, part in value.items() if part} if is_message(value) else value


def _aligned(row: tuple[str, ...], widths: list[int]) -> str:
    cells = (f"{c:{side}{w}}" for c, side, w in zip(row, "><<>>", widths, strict=True))
    return "  ".join(cells).rstrip()


def error_json(failure: Failure) -> dict[str, Any]:
    """An error as JSON, without its empty parts. `frames` begins with the line that raised."""
    parts = {
        "frames": [asdict(frame) for frame in reversed(failure.frames)],
        "cause": failure.cause and error_json(failure.cause),
        "members": [error_json(member) for member in failure.members],
    }
    return {"text": str(failure)} | {name: part for name, part in parts.items() if part}


def why_it_failed(record: Record) -> str:
    """The traceback of a failed run, with the user's frames first. Empty for any other run."""
    if record.status != "failed" or not record.error:
        return ""
    scope = focus_of(record)
    where = f" in step {scope.current.index} ({scope.current.node})" if scope.current else ""
    child = f" of {' > '.join(key for _, key in scope.address)}" if scope.address else ""
    return "\n".join([one_line(f"It failed{where}{child}:", 400), *_lines(record.error)])


def _lines(failure: Failure, lead: str = "") -> Iterator[str]:
    yield one_line(f"{lead}{failure}", 400)
    frames = failure.frames[::-1]
    for frame in (frame for frame in frames if not frame.is_library):
        yield one_line(f"  {frame.file}:{frame.line} in {frame.function}", 400)
        if frame.code:
            yield one_line(f"      {frame.code}", 400)
    if in_libraries := [frame for frame in frames if frame.is_library]:
        yield "  In libraries:"
        yield from (one_line(f"    {f.file}:{f.line} in {f.function}", 400) for f in in_libraries)
    for number, member in enumerate(failure.members[:_MOST_MEMBERS], 1):
        yield from (f"  | {line}" for line in _lines(member, f"{number}. "))
    if (hidden := len(failure.members) - _MOST_MEMBERS) > 0:
        yield f"  | and {counted(hidden, 'more error')}"
    if failure.cause:
        yield from _lines(failure.cause, "Caused by ")
