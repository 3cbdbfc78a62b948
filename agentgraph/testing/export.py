"""Writing a run, or one step of it, as a pytest file."""

import os
import re
import sys
from math import isfinite
from pathlib import Path
from typing import Any

from agentgraph import GraphError, Run, StoreError
from agentgraph.replay.backtest import Policy
from agentgraph.support.text import file_stem
from agentgraph.targets.target import ASKED_FOR, Target, bundled_names
from agentgraph.testing.recorded import RecordedStep

_WIDTH = 88  # that of ruff and black
_LONGEST_PATH = 20
_LONGEST_VALUE = 50


def write_test(
    target: Target,
    run: Run[Any],
    folder: Path,
    step: int | None = None,
    backtest: Policy | None = None,
) -> list[Path]:
    """Write a test of `run`, or of its step with this index, and its journal. Gives both paths.

    With the options of a `backtest`, the test is that of a backtest's case.
    """
    stem = f"{_identifier(target.name)}_{file_stem(run.id[:8])}"
    journal = folder / f"{stem}.jsonl"
    subject = "agent" if target.agent else "graph"
    if target.origin.mcp:
        raise StoreError(
            f"Run {run.id} took tools from --mcp, which a test would lack. Put MCPServers in the "
            "agent's code, and name that code with --target."
        )
    imported = "backtest" if backtest else None if step is None else "RecordedStep"
    if backtest:
        name, summary = f"test_{stem}_backtest", "Today's code does what a recorded run did."
        body = _backtest_body(subject, backtest)
    elif step is None:
        name, summary = f"test_{stem}", "A recorded run, replayed offline on today's code."
        body = _run_body(subject, run)
    else:
        name, summary = f"test_{stem}_step_{step}", "One node, on its input in a recorded run."
        body = _step_body(subject, run, step, RecordedStep(target.subject, run, step))
    lines = [
        f'"""{summary}"""',
        "",
        "from pathlib import Path",
        "",
        *(["import pytest", ""] if any(line.startswith("with pytest") for line in body) else []),
        "from agentgraph import load_run",
        "from agentgraph.targets import load_target",
        *([f"from agentgraph.testing import {imported}"] if imported else []),
        "",
        "HERE = Path(__file__).parent",
        "",
        "",
        f"def {name}():",
    ]
    loading = [
        *_listed(
            f"{subject} = load_target(",
            _target_arguments(target, folder, bool(backtest)),
            ").subject",
        ),
        f"recorded = load_run(HERE / {_literal(journal.name)})",
    ]
    lines += [f"    {line}".rstrip() for line in [*loading, *body]]
    test = folder / f"{name}.py"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with test.open("x", encoding="ascii") as file:
            file.write("\n".join(lines) + "\n")
    except OSError as error:
        advice = "Remove it, or name another folder."
        raise StoreError(f"{error.filename} cannot be made: {error.strerror}. {advice}") from None
    run.store.export(run.id, journal)
    return [test, journal]


def _run_body(subject: str, run: Run[Any]) -> list[str]:
    lines = ["", f"run = {subject}.replay(recorded)", ""]
    status = "cancelled" if run.status == "running" else run.status  # where a crashed one stops
    lines.append(f"assert run.status == {_literal(status)}")
    if status == "failed" and run.error:
        lines.append(f"assert run.error.name == {_literal(run.error.name)}")
    if len(run.path) > _LONGEST_PATH:
        return [*lines, f"assert len(run.path) == {len(run.path)}"]
    return lines + _listed("assert run.path == [", [_literal(name) for name in run.path], "]")


def _backtest_body(subject: str, policy: Policy) -> list[str]:
    options = [f"{name}=True" for name in ("live_reads", "reuse_replies") if getattr(policy, name)]
    if ignored := [f"{_literal(k)}: {_literal(sorted(v))}" for k, v in policy.ignore.items()]:
        options.append(f"ignore={{{', '.join(ignored)}}}")
    return [
        "",
        "# Models are called for real. No write runs.",
        *_listed("[result] = backtest(", [subject, "[recorded]", *options], ").results"),
        "",
        "assert result.passed, result.problem",
    ]


def _step_body(subject: str, run: Run[Any], index: int, recorded: RecordedStep) -> list[str]:
    step = run.record.top.visits[index]
    lines = [
        f"step = RecordedStep({subject}, recorded, {index})",
        f"assert step.node == {_literal(recorded.node)}",
        "",
    ]
    if step is run.current and run.status == "failed" and step.failures and run.error:
        return [
            *lines,
            "# Once the node is mended, assert on what step.run() returns.",
            "with pytest.raises(Exception) as raised:",
            "    step.run()",
            "",
            f"assert raised.typename == {_literal(run.error.name)}",
        ]
    lines += ["result = step.run()", ""]
    if step is run.current:
        if not run.waits:
            raise GraphError(f"Step {index} of run {run.id} has no outcome. Export an earlier one.")
        return [*lines, "assert result.paused"]
    edge = "is None" if step.edge is None else f"== {_literal(step.edge)}"
    lines.append(f"assert result.edge {edge}")
    if not all(map(_is_short, recorded.changes.values())):
        return [*lines, "assert result.changes == step.changes"]
    items = [f"{_literal(name)}: {_literal(value)}" for name, value in recorded.changes.items()]
    return lines + _listed("assert result.changes == {", items, "}")


def _target_arguments(target: Target, folder: Path, calls_model: bool) -> list[str]:
    """How the test finds the code wherever the project is checked out, and an agent's model."""
    origin = target.origin
    code, home = _importable(origin.code, Path(origin.folder))
    arguments = [_literal(code)]
    if target.agent or (calls_model and target.model_reason == ASKED_FOR):
        # A replay never calls it, but a prompt may depend on it.
        arguments.append(f"model={_literal(origin.model_option)}")
    if code not in bundled_names():
        way = Path(os.path.relpath(home.resolve(), folder.resolve())).as_posix()
        arguments.append("folder=HERE" + ("" if way == "." else f" / {_literal(way)}"))
    return arguments


def _importable(code: str, folder: Path) -> tuple[str, Path]:
    """A file as a module where it can be, so that the test shares it with the project's others."""
    source, _, name = code.rpartition(":")
    if not source.endswith(".py"):
        return code, folder
    file = Path(source)
    for depth in reversed(range(len(file.parents))):
        module = ".".join(file.relative_to(file.parents[depth]).with_suffix("").parts)
        if getattr(sys.modules.get(module), "__file__", None) == source:
            return f"{module}:{name}", file.parents[depth]
    return f"{file.name}:{name}", file.parent


def _listed(opening: str, items: list[str], closing: str) -> list[str]:
    line = opening + ", ".join(items) + closing
    return [line] if len(line) + 4 <= _WIDTH else [opening, *(f"    {i}," for i in items), closing]


def _identifier(name: str) -> str:
    return re.sub("[^a-z0-9]+", "_", name.lower())[:30].strip("_") or "run"


def _is_short(value: Any) -> bool:
    if type(value) is list:
        is_plain = all(map(_is_short, value))
    else:
        is_plain = value is None or type(value) in (str, int, bool)
        is_plain |= type(value) is float and isfinite(value) and "e" not in repr(value)
    return is_plain and len(_literal(value)) <= _LONGEST_VALUE


def _literal(value: Any) -> str:
    """The only way in which anything from a run gets into the test, other than `_identifier`."""
    if type(value) is list:
        return f"[{', '.join(map(_literal, value))}]"
    text = ascii(value)
    return f'"{text[1:-1]}"' if type(value) is str and '"' not in value else text
