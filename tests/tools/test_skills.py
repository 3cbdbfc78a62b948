import os
from pathlib import Path

import pytest

from agentgraph import AgentGraphWarning, GraphError
from agentgraph.testing import call
from agentgraph.tools import Skills
from tests.agent.agents import agent_for, results

FORMS = "---\nname: forms\ndescription: Fill in forms.\n---\n\nUse a pen.\nPress hard.\n"


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def ask(*calls):
    agent = agent_for([list(calls), "ok"], skills="skills")
    agent.run("Go.")
    return results(agent)


def read(path, **options):
    return ask(call("read_skill_file", name="forms", path=path, **options))[0]


def load(name):
    return ask(call("load_skill", name=name))[0]


def entries(*folders):
    return Skills(*folders).prompt.splitlines()[1:]


@pytest.fixture(autouse=True)
def forms(clean_surroundings):
    write("skills/forms/SKILL.md", FORMS)


def test_the_prompt_has_descriptions_and_the_rest_loads_on_demand():
    write("skills/forms/references/tax.md", "Box 7 is for tips.")
    script = [
        call("load_skill", name="forms"),
        call("read_skill_file", name="forms", path="references/tax.md"),
        "ok",
    ]
    agent = agent_for(script, skills="skills", system_prompt="Be brief.")
    assert agent.run("Go.").status == "done"
    prompt = agent.model.requests[0].messages[0].text
    assert prompt.startswith("Be brief.")
    assert "\n- forms: Fill in forms." in prompt
    assert "pen" not in prompt
    assert results(agent) == [
        "Use a pen.\nPress hard.\n\nFiles that read_skill_file can read:\nreferences/tax.md",
        "Box 7 is for tips.",
    ]
    assert {(t.read_only, t.requires_approval) for t in Skills("skills").tools} == {(True, "never")}


def test_a_folder_is_a_skill_or_holds_skills():
    write("skills/art/skill.md", FORMS.replace("forms", "art"))
    write("skills/.old/SKILL.md", "not read")
    write("skills/notes/README.md", "no skill")
    write("elsewhere/SKILL.md", FORMS.replace("forms", "zoo"))
    Path("skills/linked").symlink_to("../elsewhere")
    assert entries("skills", Path("skills/art")) == [
        "- art: Fill in art.",
        "- forms: Fill in forms.",
        "- zoo: Fill in zoo.",
    ]
    assert entries("skills/forms") == ["- forms: Fill in forms."]


def test_skills_do_not_depend_on_the_working_folder_later(monkeypatch):
    write("skills/forms/a.txt", "A")
    skills = Skills("skills")
    monkeypatch.chdir("skills")
    assert skills.tools[1]("forms", "a.txt") == "A"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + FORMS,
        FORMS.replace("\n", "\r\n"),
        "\n\n" + FORMS.replace("\nd", "\n\nd"),
        FORMS.replace("---", "--- "),
        FORMS.replace("name", "Name").replace("description", "DESCRIPTION"),
        FORMS.replace(": ", ":\N{NO-BREAK SPACE}"),
        FORMS.replace("Fill in forms.", '"Fill in forms."'),
        FORMS.replace("Fill in forms.", "|\n  Fill in\n  forms."),
        FORMS.replace("Fill in forms.", "Fill in\n    forms."),
        FORMS.replace(" Fill", "\n  Fill"),
        FORMS.replace("name: forms", "# Mine\nname: forms # short\nmetadata:\n  name: other"),
        FORMS.replace("name:", "allowed-tools: [Read]\nmade: !!python/object:os.x 1\nname:"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text):
    write("skills/forms/SKILL.md", text)
    assert entries("skills") == ["- forms: Fill in forms."]
    assert load("Forms") == "Use a pen.\nPress hard."


@pytest.mark.parametrize(
    "description", ["Use when: a form is due", "For form #12", "[Beta] Forms", "yes", "a --- b"]
)
def test_an_unquoted_description_is_taken_as_typed(description):
    write("skills/forms/SKILL.md", f"---\ndescription: {description}\nname: 1040\n---\nA\n---\nB")
    assert entries("skills") == [f"- 1040: {description}"]
    assert load("1040") == "A\n---\nB"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "neither a description nor instructions"),
        ("---\nname: forms\ndescription:\n---", "neither a description nor instructions"),
        ("---\nname: forms\ndescription: Forms.\n", "front matter does not end"),
        (FORMS.encode("utf-16"), "save it as UTF-8"),
        pytest.param(FORMS + "x" * 1_000_000, "limit of 1,000,000 bytes", id="huge"),
    ],
)
def test_a_broken_skill_names_its_file_and_the_cause(content, message):
    write("skills/forms/SKILL.md", content)
    with pytest.raises(GraphError) as caught:
        Skills("skills")
    assert str(Path("skills/forms/SKILL.md")) in str(caught.value)
    assert message in str(caught.value)
    write("skills/art/SKILL.md", FORMS.replace("forms", "art"))
    with pytest.warns(AgentGraphWarning, match=f"forms.SKILL.md.*{message}"):
        assert entries("skills") == ["- art: Fill in art."]


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        (FORMS.replace("name: forms\n", ""), "forms: Fill in forms."),
        ("# Forms\n\nUse a pen.\n\nPress hard.", "forms: Forms Use a pen."),
        ("---\nname: Tax & VAT\n---\nUse a pen.", "Tax & VAT: Use a pen."),
        (FORMS.replace("Fill in forms.", "x" * 2000), "forms: " + "x" * 2000),
        (FORMS.replace("Fill in forms.", '"Tax" forms.'), 'forms: "Tax" forms.'),
        (FORMS.replace("Fill in forms.", "'It's a form.'"), "forms: It's a form."),
        (FORMS.replace("Fill in forms.", "Fill in\nforms."), "forms: Fill in forms."),
        (
            FORMS.replace("forms.\n", "forms.\nwhen_to_use: In May.\n"),
            "forms: Fill in forms. In May.",
        ),
        (
            FORMS.replace("name:", "hint: [a] [b]\nnote: b: c\n\tx: {\nname:"),
            "forms: Fill in forms.",
        ),
        ("<!-- A licence -->\n" + FORMS, "forms: Fill in forms."),
        (FORMS.replace("Fill", "\x1b[1m"), r"forms: \x1b[1m in forms."),
    ],
    ids=range(11),
)
def test_what_other_agents_load_loads(text, entry):
    write("skills/forms/SKILL.md", text)
    assert entries("skills") == [f"- {entry}"]


def test_of_two_skills_with_one_name_the_second_goes_by_its_folder_or_gives_way():
    write("skills/tax/copy/SKILL.md", FORMS.replace("Fill in", "Copy"))
    write("theirs/forms/SKILL.md", FORMS.replace("Fill in", "Burn"))
    Path("skills/tax/again").symlink_to("..")
    with pytest.warns(AgentGraphWarning, match="theirs.*has the name 'forms' too"):
        assert entries("skills", "theirs") == ["- forms: Fill in forms.", "- copy: Copy forms."]


def test_a_skill_that_is_for_people_to_invoke_is_not_offered():
    write("skills/deploy/SKILL.md", "---\ndisable-model-invocation: true\n---\nShip it.")
    assert entries("skills") == ["- forms: Fill in forms."]
    assert "deploy" not in load("other")
    assert load("deploy") == "Ship it."


def test_a_manifest_may_be_a_link_to_a_manifest():
    write("dotfiles/SKILL.md", FORMS.replace("Fill in", "Sign"))
    Path("skills/forms/SKILL.md").unlink()
    Path("skills/forms/SKILL.md").symlink_to("../../dotfiles/SKILL.md")
    assert entries("skills") == ["- forms: Sign forms."]


def test_wrong_folders_raise():
    Path("empty").mkdir()
    for folders, message in [
        ((), "at least one folder"),
        (["missing"], "missing is not a folder"),
        (["empty"], "no SKILL.md in empty"),
    ]:
        with pytest.raises(GraphError, match=message):
            Skills(*folders)


def test_nothing_is_read_or_listed_from_outside_the_folder():
    for path in ("skills/forms-private/a", "private/a", "skills/forms/.env", "skills/forms/.git/a"):
        write(path, "classified")
    links = {"file": "../../private/a", "folder": "../../private", "env": ".env", "loop": "loop"}
    for name, destination in links.items():
        Path("skills/forms", name).symlink_to(destination)
    outside = ["../forms-private/a", str(Path("private/a").resolve()), "../missing"]
    for path in [*outside, "file", "folder/a", "env", ".env", ".git/a"]:
        assert "is hidden, or leads outside" in read(path)
    assert "classified" not in read("loop/../file") + read("loop/../folder/a")
    assert load("forms") == "Use a pen.\nPress hard."


def test_a_manifest_that_links_outside_is_refused():
    Path("skills/forms/SKILL.md").rename("outside.md")
    Path("skills/forms/SKILL.md").symlink_to("../../outside.md")
    with pytest.raises(GraphError, match="leads outside"):
        Skills("skills")


def test_what_cannot_be_read_is_an_error_for_the_model():
    write("skills/forms/logo.png", b"\x89PNG")
    write("skills/forms/huge.txt", "x" * 1_000_001)
    os.mkfifo("skills/forms/pipe")
    Path("skills/forms/loop").symlink_to("loop")
    assert "logo.png is not UTF-8 text" in read("logo.png")
    assert "over the limit of 1,000,000 bytes" in read("huge.txt")
    for path in ("pipe", "loop", "missing", "."):
        assert f"has no file {path}." in read(path)
    assert "no skill 'farms'. Use one of these: forms." in load("farms")


def test_a_long_file_comes_in_pages():
    write("skills/forms/long.txt", "a" * 16_000 + "b")
    write("skills/forms/empty.txt", "")
    assert read("long.txt") == "a" * 16_000 + "\n[Page 1 of 2.]"
    assert read("long.txt", page=2) == "b\n[Page 2 of 2.]"
    assert "has pages 1 to 2" in read("long.txt", page=0)
    assert read("empty.txt") == ""


def test_a_long_list_of_files_is_cut():
    for number in range(102):
        write(f"skills/forms/{number:03}", "")
    assert load("forms").endswith("\n098\n099\n[and more]")
