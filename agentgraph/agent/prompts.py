"""What the ReAct agent says to its model. Nothing here knows about any one task."""

from agentgraph.models.messages import Message, ToolCall

REACT_SYSTEM = (
    "Work in steps. First say in one sentence what you will do next, then do it by calling a "
    "tool, then read its result. Rely on the tools, not on guesses. When you have all that you "
    "need, call finalAnswer."
)
ACT_PROMPT = "Call the tool for that step."
FINAL_ANSWER_DESCRIPTION = "Call this alone, when you are ready to give the answer."
FINAL_ANSWER_RESULT = "Ready."


def plan_prompt(query: str, step: int) -> str:
    """Ask for the Thought of a step. Steps count from 0."""
    if step == 0:
        return "Plan only your first step, in one sentence."
    return f"Plan only your next step, in one sentence. The request was: {query}"


def answer_prompt(query: str) -> str:
    """Ask for the final answer."""
    return f"The request was: {query}\nState the final answer, or say that there is none."


def _step(query: str, step: int, thought: str, call: ToolCall, result: str) -> list[Message]:
    return [
        Message("user", plan_prompt(query, step)),
        Message("assistant", thought),
        Message("user", ACT_PROMPT),
        Message("assistant", tool_calls=(call,)),
        Message("tool", result, tool_call_id=call.id),
    ]


_QUERY = "Which is the longest river in Peru?"

EXAMPLE: tuple[Message, ...] = (
    Message("user", _QUERY),
    *_step(
        _QUERY,
        0,
        "I will call listRivers with country = Peru.",
        ToolCall("example1", "listRivers", '{"country": "Peru"}'),
        '["Huallaga", "Ucayali"]',
    ),
    *_step(
        _QUERY,
        1,
        "I will call longerRiver with Huallaga and Ucayali.",
        ToolCall("example2", "longerRiver", '{"first": "Huallaga", "second": "Ucayali"}'),
        "Ucayali",
    ),
    *_step(
        _QUERY,
        2,
        "The result is Ucayali, so I will call finalAnswer.",
        ToolCall("example3", "finalAnswer"),
        FINAL_ANSWER_RESULT,
    ),
    Message("user", answer_prompt(_QUERY)),
    Message("assistant", "The longest river in Peru is the Ucayali."),
)
"""One worked run from an unrelated domain. Small models follow an example better than a rule."""
