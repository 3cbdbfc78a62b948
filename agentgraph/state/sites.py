"""What the code that reads a field is about to do with it, from the instructions that follow.

In `state.items.append(x)` or `state.items[-1]`, the list goes straight into one operation and is
never seen. Only then may it be stood in for. Code that is not recognised gets a real copy.
"""

import dis
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Literal

from agentgraph.state.memo import Memo

Use = Literal["size", "item"]
_METHODS = ("append", "extend", "get", "setdefault")
_TESTS = ("POP_JUMP_IF_", "POP_JUMP_FORWARD_IF_", "POP_JUMP_BACKWARD_IF_", "TO_BOOL", "UNARY_NOT")
_SUBSCRIPTS = ("BINARY_SUBSCR", "STORE_SUBSCR")
_LOADS = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
# These push one result at most, or work on the top alone. So the depth shows if they reach the field.
_OPERANDS = (
    *_LOADS,
    "LOAD_ATTR",
    "LOAD_METHOD",
    "BUILD_",
    "BINARY_",
    "FORMAT_",
    "CONVERT_VALUE",
    "UNARY_",
    "CALL",
    "PRECALL",
    "KW_NAMES",
)
_uses: Memo[dict[tuple[int, str], Use]] = Memo()


def use_of(name: str, frame: FrameType) -> Use | None:
    """What `frame`, which is reading the attribute `name`, does with it."""
    code = frame.f_code
    if (uses := _uses.by_id(id(code))) is None:
        uses = _uses.remember(code, _uses_in(code))
    use = uses.get((frame.f_lasti, name))
    return None if use == "size" and "len" in frame.f_globals else use


def _uses_in(code: CodeType) -> dict[tuple[int, str], Use]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return {
        (step.offset, step.argval): use
        for index, step in enumerate(steps)
        if step.opname == "LOAD_ATTR"
        and (use := _use(steps[max(index - 2, 0) : index + 1], steps[index + 1 : index + 40]))
    }


def _use(before: Sequence[dis.Instruction], after: Sequence[dis.Instruction]) -> Use | None:
    first = after[0]
    if first.opname.startswith(_TESTS) or (
        first.opname in ("CALL", "PRECALL") and first.arg == 1 and _is_len(before)
    ):
        return "size"
    if first.opname == "CONTAINS_OP" or (
        first.argval in _METHODS
        and _effect(first) == 1
        and first.opname in ("LOAD_ATTR", "LOAD_METHOD")
    ):
        return "item"
    if not first.opname.startswith(_LOADS):
        return None
    depth = 1  # of the stack, from the field up
    for index, step in enumerate(after):
        if depth == 2 and (
            step.opname in _SUBSCRIPTS or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
        ):
            return "item"
        following = [(s.opname, s.arg) for s in after[index : index + 3]]
        if depth == 2 and following[:2] == [("COPY", 2)] * 2:  # as in items[key] += 1
            return "item"
        is_put_back = [name for name, _ in following[1:]] == ["SWAP", "STORE_ATTR"] and before[
            -2
        ].opname == "COPY"
        if depth == 2 and (step.opname, step.argrepr) == ("BINARY_OP", "+=") and is_put_back:
            return "item"
        depth += _effect(step)
        if depth < 2 or not step.opname.startswith(_OPERANDS):
            return None
    return None


def _is_len(before: Sequence[dis.Instruction]) -> bool:
    return (
        len(before) == 3
        and (before[0].opname, before[0].argval, _effect(before[0])) == ("LOAD_GLOBAL", "len", 2)
        and before[1].opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        and _effect(before[1]) == 1
        and not (before[1].is_jump_target or before[2].is_jump_target)
    )


def _effect(step: dis.Instruction) -> int:
    return dis.stack_effect(step.opcode, step.arg)
