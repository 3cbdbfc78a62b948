"""What the code that reads a field is about to do with it, from the instructions that follow.

In `state.items[-1]` or `state.doc.rows.append(x)`, the list goes straight into one operation and is
never seen. Only then may it be stood in for. Code that is not recognised gets a real copy.
"""

import dis
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Literal

from agentgraph.state.memo import Memo

Use = Literal["size", "item", "field"]
Uses = tuple[Use, ...]
"""What is done with a value, then with the result of that, and so on."""
_GETTERS = ("get", "setdefault")
_METHODS = ("append", "extend", "update", *_GETTERS)
_TESTS = ("POP_JUMP_IF_", "POP_JUMP_FORWARD_IF_", "POP_JUMP_BACKWARD_IF_", "TO_BOOL", "UNARY_NOT")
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
_uses: Memo[dict[tuple[int, str], Uses]] = Memo()


def uses_of(name: str, frame: FrameType) -> Uses:
    """What `frame`, which is reading the attribute `name`, does with it."""
    code = frame.f_code
    if (known := _uses.by_id(id(code))) is None:
        known = _uses.remember(code, _uses_in(code))
    uses = known.get((frame.f_lasti, name), ())
    return uses[:-1] if uses and uses[-1] == "size" and "len" in frame.f_globals else uses


def _uses_in(code: CodeType) -> dict[tuple[int, str], Uses]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return {
        (step.offset, step.argval): uses
        for index, step in enumerate(steps)
        if step.opname == "LOAD_ATTR"
        and (uses := _chain(steps[max(index - 2, 0) : index + 1], steps[index + 1 : index + 60]))
    }


def _chain(before: Sequence[dis.Instruction], after: Sequence[dis.Instruction]) -> Uses:
    """The uses of the value that `before` leaves on the stack."""
    if len(after) < 2:
        return ()
    first, second = after[:2]
    if first.opname.startswith(_TESTS) or (
        first.opname in ("CALL", "PRECALL") and first.arg == 1 and _is_len(before)
    ):
        return ("size",)
    if first.opname == "CONTAINS_OP":
        return ("item",)
    if first.opname == "STORE_ATTR" or (
        (first.opname, first.arg, second.opname) == ("COPY", 1, "LOAD_ATTR")  # as in doc.n += 1
    ):
        return ("field",)
    if first.opname == "LOAD_ATTR" and not _effect(first):
        return ("field", *_chain(before, after[1:]))
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.argval in _METHODS:
        call = _consumer(after[1:], 2) if first.argval in _GETTERS else None
        is_plain = call is not None and after[call + 1].opname == "CALL"
        return ("item", *(_chain(before, after[call + 2 :]) if call and is_plain else ()))
    return _subscript(before, after) if first.opname.startswith(_LOADS) else ()


def _consumer(steps: Sequence[dis.Instruction], depth: int) -> int | None:
    """The index of the first step that leaves one result in the place of `depth` values."""
    for index, step in enumerate(steps):
        depth += _effect(step)
        if not step.opname.startswith(_OPERANDS):
            return None
        if depth < 2:
            return index if depth == 1 else None
    return None


def _subscript(before: Sequence[dis.Instruction], after: Sequence[dis.Instruction]) -> Uses:
    depth = 1  # of the stack, from the value up
    for index, step in enumerate(after):
        operation = step.opname, step.argrepr
        following = [(s.opname, s.arg) for s in after[index : index + 3]]
        if depth == 2 and (step.opname == "BINARY_SUBSCR" or operation == ("BINARY_OP", "[]")):
            return ("item", *_chain(before, after[index + 1 :]))
        if (depth, step.opname) in ((2, "STORE_SUBSCR"), (3, "BINARY_SLICE")):
            return ("item",)
        if depth == 2 and following[:2] == [("COPY", 2)] * 2:  # as in items[key] += 1
            return ("item",)
        if depth == 2 and operation == ("BINARY_OP", "+=") and before[-2].opname == "COPY":
            is_put_back = [name for name, _ in following[1:]] == ["SWAP", "STORE_ATTR"]
            return ("item",) if is_put_back else ()
        depth += _effect(step)
        if depth < 2 or not step.opname.startswith(_OPERANDS):
            return ()
    return ()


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
