import pytest


@pytest.fixture
def run_pytest(pytester):
    """Runs pytest in a process of its own, with no plugins but ours and xdist."""

    def run(*options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
            xdist = ["-p", "xdist"] if "-n2" in options else []
            return pytester.runpytest_subprocess("-p", "agentgraph", *xdist, *options, timeout=300)

    return run


@pytest.fixture
def flow(pytester):
    """A project with one module, `flow`, whose effect leaves a line in sent.txt."""
    return pytester.makepyfile(
        flow="""
        from typing import Literal

        from agentgraph import END, Context, Graph, State

        class Letter(State):
            text: str = "hi"
            receipt: str = ""

        def post(text: str) -> str:
            with open("sent.txt", "a") as sent:
                sent.write(ascii(text) + "\\n")
            return text[::-1]

        def sort(letter: Letter) -> Literal["send", "drop"]:
            if letter.text == "bug":
                raise KeyError("bug")
            return "send" if letter.text else "drop"

        async def send(letter: Letter, ctx: Context) -> None:
            if letter.text != "ask" or await ctx.ask("sure", "Sure?", answer=bool):
                letter.receipt = await ctx.effect("post", post, letter.text)

        graph = Graph(Letter, {sort: {"send": send, "drop": END}, send: END}, name="mail")
        """
    )
