"""An agent with two tools. Run this file itself to see what each tool choice does."""

from agentgraph import Agent, tool

DEFAULT_INPUT = "What is 1234 times 5678?"


def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


agent = Agent(
    "auto",
    "You are a calculator. Use your tools for all arithmetic, then state the result.",
    [tool(add, read_only=True), tool(multiply, read_only=True)],
    name="calculator",
)


def compare_tool_choices() -> None:
    """Ask one question with tools optional, forbidden and required, then with one tool named."""
    for choice in ("auto", "none", "required", "multiply"):
        print(f"\ntool_choice={choice!r}")
        agent.reset()
        agent.run(DEFAULT_INPUT, tool_choice=choice)


if __name__ == "__main__":
    compare_tool_choices()
