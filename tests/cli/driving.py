"""Ways to drive the command: in this process, as a process of its own, and on a terminal."""

import json
import os
import select
import shlex
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import psutil
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from agentgraph.cli.app import app
from tests.servers import eventually

PATIENCE = 120  # Seconds after which a test that waits for a process has failed.
COMMAND = [sys.executable, "-m", "agentgraph"]


def forget_modules_in(folder):
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{folder}{os.sep}"):
            del sys.modules[name]


@cache
def _command():
    """Built once. `CliRunner.invoke` builds it for each call, which takes longer than most commands."""
    return get_command(app)


def cli(*words, code=0, stdin=None):
    """Run a command in this process, and check its exit `code` unless that is None."""
    with CliRunner().isolation(stdin) as streams:
        with pytest.raises(SystemExit) as ended:
            _command().main(words, prog_name="agentgraph")
        sys.stdout.flush()
        sys.stderr.flush()
        stdout, stderr, both = (stream.getvalue().decode() for stream in streams)
    result = SimpleNamespace(exit_code=ended.value.code, stdout=stdout, stderr=stderr, output=both)
    forget_modules_in(Path.cwd())  # the next command would be a new process
    assert code in (None, result.exit_code), result.output
    return result


def cli_json(*words, **options):
    return json.loads(cli(*words, "--json", **options).stdout)


def refusal(*words, **options):
    """The single line with which a command refuses."""
    result = cli(*words, code=2, **options)
    [line] = [line for line in result.output.splitlines() if not line.startswith("Model: ")]
    assert line.startswith("Error: ")
    assert result.stdout == ""
    return line.removeprefix("Error: ")


def offered(result, verb):
    """The words of each command with this verb that a result suggests."""
    lines = (line for line in result.output.splitlines() if f"agentgraph {verb} " in line)
    return [shlex.split(line.partition("agentgraph ")[2]) for line in lines]


def write(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(dedent(source).lstrip("\n"), encoding="utf-8")


def edit(path, old, new):
    source = Path(path).read_text()
    assert old in source
    Path(path).write_text(source.replace(old, new))


@contextmanager
def process(*words, command=COMMAND, **options):
    """A real process with pipes, which does not outlive the block."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, *words], text=True, **(pipes | options)) as started:
        try:
            yield started
        finally:
            started.kill()


class Terminal:
    """The user's side of a pty."""

    def __init__(self, descriptor, started):
        self._descriptor, self._process, self._unread = descriptor, started, b""

    def expect(self, text):
        """Wait for `text`, and give all that came up to it."""
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, found, self._unread = self._unread.partition(text.encode())
        return (before + found).decode().replace("\r\n", "\n")

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def press_ctrl_c(self):
        # Python misses a signal that comes after its prompt and before its read, so wait for the read.
        process = psutil.Process(self._process.pid)
        eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
        self.type("\x03")

    def exit_code(self):
        return self._process.wait(PATIENCE)


@contextmanager
def terminal(*words):
    """A real process whose controlling terminal is a pty, so that Ctrl-C is a signal."""
    ours, theirs = os.openpty()
    start = "import os; os.login_tty(os.dup(0)); from agentgraph.cli import main; main()"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    try:
        with process(*words, command=[sys.executable, "-c", start], **streams) as started:
            os.close(theirs)
            yield Terminal(ours, started)
    finally:
        os.close(ours)
