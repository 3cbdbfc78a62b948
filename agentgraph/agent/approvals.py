"""Decisions about tool calls, and the approver that asks a person."""

import json
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from agentgraph.agent.display import write
from agentgraph.tools.tool import Tool


def _with_old_outline(schema: dict[str, Any]) -> None:
    # A question's id is made from its schema's `properties`, and stored runs wait on those ids.
    schema["patternProperties"] = {"^arguments$": schema["properties"].pop("arguments")}


@dataclass(
    frozen=True, config=ConfigDict(extra="forbid", strict=True, json_schema_extra=_with_old_outline)
)
class Decision:
    """`permanent` approves all further calls of a `once` tool in this run or thread.

    The model reads `reason`. `arguments` replace all those of the call.
    """

    approved: bool
    permanent: bool = False
    reason: str = ""
    arguments: dict[str, Any] | None = Field(default=None, exclude_if=lambda given: given is None)

    def __bool__(self) -> bool:
        return self.approved


Approver = Callable[
    [Tool[..., Any], dict[str, Any]], Decision | bool | Awaitable[Decision | bool | None] | None
]
_one_at_a_time = threading.Lock()


class NobodyToAskError(Exception):
    """The default approver has no one to ask, so the run pauses."""


def ask_user(tool: Tool[..., Any], arguments: dict[str, Any]) -> Decision:
    """The default approver: ask in the terminal or notebook."""
    in_notebook = "ipykernel" in sys.modules
    if not (in_notebook or (sys.stdin and sys.stdin.isatty())):
        raise NobodyToAskError
    choices = {"y": "yes", "n": "no"} | (
        {"a": "always"} if tool.requires_approval == "once" else {}
    )
    menu = ", ".join(f"[{letter}]{word[1:]}" for letter, word in choices.items())
    with _one_at_a_time:
        # Where input() prompts, so that the person sees it even if the output is redirected.
        screen = sys.stdout if in_notebook or sys.stdout.isatty() else sys.stderr
        write(f"The model wants to call {tool.name} with:\n", screen)
        write(json.dumps(arguments, indent=2, ensure_ascii=False) + "\n", screen)
        try:
            while True:
                write(f"Approve? {menu}, then a reason if you like:", screen)
                word, _, reason = input(" ").strip().partition(" ")
                word = word.lower().rstrip(",:.")
                choice = choices.get(word, word)
                if choice in choices.values():
                    break
            if choice == "no" and not reason:
                write("Why not? (Enter for no reason)", screen)
                with suppress(EOFError):
                    reason = input(" ")
        except (EOFError, NotImplementedError):  # the second: a notebook that runs unattended
            raise NobodyToAskError from None
    return Decision(choice != "no", choice == "always", reason.strip())
