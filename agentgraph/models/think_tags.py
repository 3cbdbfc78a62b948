"""Telling an inline `<think>` block from the answer, while the text arrives."""

from typing import Literal

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkSplitter:
    """Takes a leading `<think>` block out of a text. Tags later in the text are part of it."""

    def __init__(self) -> None:
        self._place: Literal["start", "thought", "gap", "answer"] = "start"
        self._held = ""
        self._thought: list[str] = []

    @property
    def thought(self) -> str:
        """What was inside the block."""
        return "".join(self._thought).strip()

    @property
    def is_holding(self) -> bool:
        """Whether it has text that may yet turn out to be the answer."""
        return self._place == "start" and bool(self._held.strip())

    def feed(self, piece: str) -> str:
        """The part of the answer that is certain now that `piece` has come."""
        text, self._held = self._held + piece, ""
        if self._place == "start":
            head = text.lstrip()
            if head.startswith(_OPEN):
                self._place, text = "thought", head.removeprefix(_OPEN)
            elif _OPEN.startswith(head):
                self._held = text
                return ""
            else:
                self._place = "answer"
        if self._place == "thought":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._place = "gap"
            else:
                thought, self._held = thought[: -len(_CLOSE)], thought[-len(_CLOSE) :]
            self._thought.append(thought)
        if self._place == "gap" and (text := text.lstrip()):
            self._place = "answer"
        return text

    def close(self) -> str:
        """The rest of the answer. A block that never closed is all thought."""
        held, self._held = self._held, ""
        if self._place == "thought":
            self._thought.append(held)
            return ""
        return held
