import re
import shlex
from pathlib import Path

from typer.main import get_group

from agentgraph.cli.app import app
from tests.cli.driving import cli
from tests.loopback import completion

MANUAL = Path(__file__).parents[2] / "docs/cli.md"


def test_the_manuals_commands_work_in_order(server):
    server.then = completion("42")
    lines = "".join(re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)).splitlines()
    for line in lines:
        program, *words = shlex.split(line, comments=True)
        stated = re.search(r"#.*exit (\d+)", line)
        assert program == "agentgraph"
        cli(*words, code=int(stated[1]) if stated else 0, stdin="Hello\n")
    assert Path("refunds.txt").read_text().split()[1:] == ["40.00"]
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")


def listed_under(heading):
    table = MANUAL.read_text().partition(f"| {heading} |")[2].partition("\n\n")[0]
    cells = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    return sorted(code.split()[0] for code in re.findall(r"`(.*?)`", cells))


def test_every_command_is_listed_once():
    assert listed_under("Command") == sorted(get_group(app).commands)
