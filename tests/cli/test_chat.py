import threading
from pathlib import Path

import pytest

from tests.cli.driving import PATIENCE, cli, cli_json, offered, refusal, terminal, write
from tests.cli.samples import MAILER
from tests.loopback import Response, chunk, completion, error_response, event, tool_call


def history(server):
    return [message["content"] for message in server.requests[-1].json["messages"][1:]]


def test_turns_share_a_history_and_count_tokens(server):
    server.play(completion("Hello."), completion("Ada."))
    result = cli("chat", "calculator", stdin="I am Ada.\n\nWho am I?\n/quit\nunread\n")
    assert result.stdout == "Hello.\nAda.\n"
    assert history(server) == ["I am Ada.", "Hello.", "Who am I?"]
    assert "Tokens: 10 in, 5 out; 30 in this chat" in result.stderr


def test_a_later_chat_goes_on_with_the_history_and_the_model(server):
    server.play(completion("1"), completion("2"), completion("3"))
    [again] = offered(cli("chat", "calculator", "--model", "openai:mine", stdin="a\n"), "chat")
    assert "45 in this chat" in cli(*again, stdin="b\nc\n").stderr
    assert history(server) == ["a", "1", "b", "2", "c"]
    assert server.requests[-1].json["model"] == "mine"


def test_new_forgets_and_a_mistyped_command_is_not_sent(server):
    server.play(completion("1"), completion("2"))
    assert "no command /nwe" in cli("chat", "calculator", stdin="a\n/nwe\n/new\nb\n").stderr
    assert history(server) == ["b"]


def test_a_failed_turn_does_not_end_the_chat(server):
    server.play(error_response(400, "Not today."), completion("Better."))
    result = cli("chat", "calculator", stdin="a\nb\n", code=1)
    assert "Not today." in result.stderr
    assert result.stdout == "Better.\n"


@pytest.mark.parametrize("options", [[], ["--thread", "t"]])
def test_retry_goes_on_after_a_failure_and_asks_again_after_an_answer(server, options):
    server.play(error_response(400, "Not today."), *map(completion, "123"))
    result = cli("chat", "calculator", *options, stdin="a\n/retry\n/retry\nb\n", code=0)
    assert result.stdout == "1\n2\n3\n"
    assert history(server) == ["a", "2", "b"]


def test_piped_lines_approve_nothing(server):
    write("mailer.py", MAILER)
    server.play(completion("", tool_call("send", to="ada")), completion("Sent."))
    result = cli("chat", "mailer.py", stdin="Go\ny\n", code=3)
    assert not Path("sent.txt").exists()
    assert cli_json(*offered(result, "approve")[0])["output"] == "Sent."


def test_only_agents_chat(server):
    assert "only agents chat" in refusal("chat", "refund")
    cli("run", "refund", code=3)
    assert "cannot go on" in refusal("chat", "calculator", "--after", "last")


def test_on_a_terminal_it_streams_asks_and_survives_ctrl_c(server):
    released = threading.Event()

    def endless():
        yield event(chunk(role="assistant", content="Once upon a time "))
        released.wait(PATIENCE)

    write("mailer.py", MAILER)
    story = Response(endless(), content_type="text/event-stream")
    server.play(story, completion("", tool_call("send", to="ada")), completion("Sent."))
    with terminal("chat", "mailer.py") as screen:
        screen.expect("You: ")
        screen.type("A story\n")
        screen.expect("Once upon")
        screen.press_ctrl_c()
        screen.expect("Interrupted.")
        released.set()
        screen.expect("You: ")
        screen.type("Mail Ada\n")
        screen.expect("Approve?")
        screen.type("y\n")
        assert "Sent." in screen.expect("You: ")
        screen.type("\x04")
        screen.expect("--after")
        assert screen.exit_code() == 0
    assert [run["status"] for run in cli_json("runs")] == ["done", "cancelled"]
    assert Path("sent.txt").read_text() == "ada\n"


def test_chat_takes_up_a_thread(server):
    server.play(completion("1"), completion("2"), completion("3"))
    cli("run", "calculator", "a", "--thread", "ada")
    [again] = offered(cli("chat", "calculator", "--thread", "ada", stdin="b\n/new\n"), "chat")
    cli(*again, stdin="c\n")
    assert history(server) == ["a", "1", "b", "2", "c"]
    assert "only agents have threads" in refusal("run", "refund", "--thread", "ada")
