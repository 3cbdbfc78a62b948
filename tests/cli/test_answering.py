from pathlib import Path

import pytest

from tests.cli.driving import cli, cli_json, edit, offered, refusal, terminal, write
from tests.cli.samples import MAILER, asking
from tests.loopback import completion, tool_call


def pause_on(**types):
    write("form.py", asking(**types))
    return cli("run", "form.py", code=3)


def mail(server, *recipients, then="Done."):
    write("mailer.py", MAILER)
    server.play(*(completion("", tool_call("send", to=to)) for to in recipients), completion(then))


def told(server):
    return server.requests[-1].json["messages"][-1]["content"]


def test_the_printed_command_approves_once():
    [approve] = offered(cli("run", "refund", code=3), "approve")
    assert cli_json(*approve)["path"] == ["triage", "review", "pay"]
    assert "answered already, so this answer was dropped" in refusal(*approve)
    assert "takes no answer. This one was dropped." in refusal("deny", "last")
    assert Path("refunds.txt").read_text().count("250.00") == 1


def test_a_fork_first_names_the_calls_that_it_may_repeat():
    cli(*offered(cli("run", "refund", code=3), "approve")[0])
    told = cli("fork", "last", "--at", "2", code=3).stderr
    assert "may repeat these calls" in told and "took place in step 2" in told


def test_a_repeated_command_never_answers_the_next_question(server):
    mail(server, "ada", "bob")
    approve, _always = offered(cli("run", "mailer.py", "Go", code=3), "approve")
    cli(*approve, code=3)
    assert "has been answered already" in refusal(*approve)
    assert Path("sent.txt").read_text() == "ada\n"


@pytest.mark.parametrize(("options", "name"), [([], "grace"), (["--by", "Ada L"], "Ada L")])
def test_answers_record_who_gave_them(monkeypatch, options, name):
    monkeypatch.setenv("LOGNAME", "grace")
    cli("run", "refund", code=3)
    cli("deny", "last", *options)
    [question] = cli_json("show", "last")["steps"][1]["questions"]
    assert (question["answer"], question["answered_by"]) == (False, name)


def test_the_model_reads_the_reason(server):
    mail(server, "ada")
    assert '"to": "ada"' in cli("run", "mailer.py", "Go", code=3).stdout
    cli("deny", "last", "--reason", "Wrong Ada.")
    assert told(server) == "The user denied this call. Reason: Wrong Ada."
    assert not Path("sent.txt").exists()


def test_always_covers_further_calls(server):
    mail(server, "ada", "bob")
    cli("run", "mailer.py", "Go", code=3)
    assert cli_json("approve", "last", "--always")["output"] == "Done."
    assert Path("sent.txt").read_text() == "ada\nbob\n"


def test_always_is_refused_where_it_would_not_hold(server):
    mail(server, "ada")
    edit("mailer.py", '"once"', '"always"')
    assert "--always" not in cli("run", "mailer.py", "Go", code=3).output
    assert "must be approved each time" in refusal("approve", "last", "--always")


def test_a_reason_that_cannot_be_kept_is_not_dropped_silently():
    cli("run", "refund", code=3)
    assert "--reason is dropped" in cli("deny", "last", "--reason", "Too much.").stderr


def test_one_of_several_questions_must_be_named():
    pause_on(wine="bool", cheese="bool")
    assert "has 2 open questions. Name one with --question" in refusal("approve", "last")
    [left] = cli_json("deny", "last", "--question", "cheese", code=3)["questions"]
    run = cli_json("approve", "last", "--question", left["id"][:4])
    assert run["state"]["answers"] == ["True", "False"]


@pytest.mark.parametrize("verb", ["approve", "deny"])
@pytest.mark.parametrize("hint", ["str", "int", "object", "bool | str"])
def test_yes_or_no_answers_nothing_else(verb, hint):
    assert offered(pause_on(it=hint), verb) == []
    assert "is no yes or no question. Use agentgraph answer" in refusal(verb, "last")


@pytest.mark.parametrize(
    ("hint", "typed", "value"),
    [
        ("str", "plain words", "'plain words'"),
        ("str", "42", "'42'"),
        ("str", "no", "'no'"),
        ("str", "[draft", "'[draft'"),
        ("str", '"quoted"', "'quoted'"),
        ("str | None", "null", "None"),
        ("int", "42", "42"),
        ("bool", "No", "False"),
        ("bool", "true", "True"),
        ("Literal['red', 'blue']", "blue", "'blue'"),
        ("list[int]", "[1, 2]", "[1, 2]"),
        ("date", "2031-02-03", "datetime.date(2031, 2, 3)"),
    ],
)
def test_an_answer_is_read_by_the_questions_type(hint, typed, value):
    pause_on(it=hint)
    assert cli_json("answer", "last", typed)["state"]["answers"] == [value]


@pytest.mark.parametrize(
    ("hint", "typed", "message"),
    [
        ("int", "many", "'many' is not of type 'integer'"),
        ("bool", "1", "1 is not of type 'boolean'"),
        ("Literal['red', 'blue']", "green", "'green' is not one of ['red', 'blue']"),
        ("list[int]", "[1,", "The answer is not JSON"),
    ],
)
def test_a_wrong_answer_leaves_the_run_paused(hint, typed, message):
    pause_on(it=hint)
    assert message in refusal("answer", "last", typed)
    assert cli_json("show", "last")["status"] == "paused"


def test_an_answer_that_only_its_type_rejects_is_asked_again():
    pause_on(it="Annotated[str, AfterValidator(date.fromisoformat)]")
    result = cli("answer", "last", "tomorrow", code=2)
    assert "is still open" in result.stderr
    assert len(offered(result, "answer")) == 1


def test_a_question_says_what_it_takes():
    assert 'The answer is "red" or "blue".' in pause_on(it="Literal['red', 'blue']").stdout


def test_a_terminal_is_asked_and_the_run_does_not_pause(server):
    mail(server, "ada", "bob")
    with terminal("run", "mailer.py", "Go") as screen:
        assert 'call send with:\n{\n  "to": "ada"\n}' in screen.expect("Approve?")
        screen.type("y\n")
        assert '"to": "bob"' in screen.expect("Approve?")
        screen.type("n Not Bob.\n")
        screen.expect("Picture: ")
        assert screen.exit_code() == 0
    assert Path("sent.txt").read_text() == "ada\n"
    assert told(server) == "The user denied this call. Reason: Not Bob."


def test_ctrl_c_at_the_approval_runs_nothing(server):
    mail(server, "ada")
    with terminal("run", "mailer.py", "Go") as screen:
        screen.expect("if you like: ")
        screen.press_ctrl_c()
        assert "Traceback" not in screen.expect("Picture: ")
        assert screen.exit_code() == 130
    assert cli_json("recover", "last", code=3)["node"] == "approve"
    assert not Path("sent.txt").exists()


def test_a_call_cannot_hide_from_its_approver_by_looking_like_a_key(server):
    disguised = "postgres://a:eve,mallory@ sk-and-everyone0in0the0address0book"
    mail(server, f"{disguised} loopback-key-0123")
    paused = cli("run", "mailer.py", "Go", code=3)
    for result in (paused, cli("show", "last")):
        assert f'"to": "{disguised} [redacted]"' in result.stdout.partition("\nQuestion ")[2]


def test_a_busy_thread_may_refuse_a_message(server):
    write("mailer.py", MAILER)
    server.play(completion("", tool_call("send", to="ada")))
    turn = ("run", "mailer.py", "Go", "--thread", "t", "--model", "openai:x")
    assert cli_json(*turn, code=3)["thread"] == "t"
    assert "thread is busy" in refusal(*turn, "--if-busy", "refuse")
    assert "Add --thread" in refusal(*turn[:3], "--if-busy", "refuse")
