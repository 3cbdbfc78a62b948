from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel, Field

from tests.kit import Box, Outside, only


def journaled(**arguments):
    async def work(state, ctx):
        await ctx.effect("send", lambda **_: None, **arguments)

    return only(work).run(Box()).steps[0].effects[0].arguments


def test_no_key_reaches_the_journal(monkeypatch, tmp_path):
    monkeypatch.setenv("ACME_API_KEY", "from-the-environment")

    @dataclass
    class Client:
        key: str

    @dataclass
    class Deps:
        client: Client

    def send(client, url, api_key, headers):
        raise OSError(f"401 for {url}")

    async def work(state, ctx):
        url = "https://example.com/?k=from-the-environment"
        await ctx.effect(
            "send", send, ctx.deps.client, url, "by-its-name", {"Authorization": "in-a-header"}
        )

    with pytest.raises(OSError) as caught:
        only(work, deps=Deps).run(Box(), deps=Deps(Client("inside-deps")))
    run = caught.value.run
    run.store.export(run.id, tmp_path / "run.jsonl")
    text = (tmp_path / "run.jsonl").read_text()
    assert "401 for https://example.com/?k=[redacted]" in text
    for secret in ("from-the-environment", "by-its-name", "in-a-header", "inside-deps"):
        assert secret not in text


def test_text_anywhere_under_a_secret_name_is_masked_and_other_text_is_kept():
    plain = (
        '{"db":"postgres://db:5432/shop","admin":"ops@example.com"} sk-1234-fix-the-login-redirect'
    )
    url = "postgres://app:;./drop_all.sh;@db/shop"

    async def work(state, ctx):
        await ctx.effect(
            "send",
            lambda **_: None,
            password=["a"],
            secret={"value": "b"},
            note=plain,
            url="postgres://me:pw@db",
        )
        await ctx.ask("ok", url, answer=bool, about=url)

    run = only(work).run(Box())
    assert run.current.effects[0].arguments == {
        "password": ["[redacted]"],
        "secret": {"value": "[redacted]"},
        "note": plain,
        "url": "postgres://me:[redacted]@db",
    }
    assert run.questions[0].about == run.questions[0].prompt == url


@pytest.mark.parametrize(
    "arguments",
    [
        {"credentials": {"type": "service_account", "pem": "hidden"}},
        {"authorization": {"type": "bearer", "value": "hidden"}},
        {"private_key": "hidden"},
        {"passphrase": "hidden"},
        {"headers": {"Cookie": "session=hidden"}},
    ],
)
def test_credentials_in_their_usual_forms_are_masked(arguments):
    assert "hidden" not in str(journaled(**arguments))


@pytest.mark.parametrize("kind", ["string", ["string", "null"]])
def test_the_schema_of_a_parameter_with_a_secret_name_is_kept(kind):
    properties = {"password": {"type": kind, "description": "The new one."}}
    assert journaled(properties=properties) == {"properties": properties}


def test_a_secret_that_changes_among_large_arguments_is_masked():
    async def work(state, ctx):
        for key in ("first", "second"):
            await ctx.effect(key, lambda **_: None, body="x" * 1000, password=key)

    effects = only(work).run(Box()).steps[0].effects
    assert [effect.arguments["password"] for effect in effects] == ["[redacted]"] * 2


def test_an_errors_attribute_with_a_secret_name_is_not_journaled():
    error = RuntimeError("declined")
    error.code, error.token = 51, "hidden"
    with pytest.raises(RuntimeError) as caught:
        only(lambda state: Outside(error)()).run(Box())
    assert caught.value.run.error.attributes == {"code": 51}


def test_a_field_that_is_kept_out_of_the_repr_is_kept_out_of_the_journal():
    class Login(BaseModel):
        user: str
        pin: str = Field(repr=False)

    @dataclass
    class Card:
        number: str = field(repr=False)

    async def work(state, ctx):
        await ctx.effect("send", lambda login, card: None, Login(user="ada", pin="1"), Card("2"))

    assert only(work).run(Box()).steps[0].effects[0].arguments == {
        "login": {"user": "ada", "pin": "[redacted]"},
        "card": {"number": "[redacted]"},
    }


def test_an_errors_flag_is_no_secret_whatever_its_name():
    def refuse(state):
        error = PermissionError()
        error.needs_auth, error.cookie, error.auth, error.password = True, None, "me:mine", 1234
        raise error

    with pytest.raises(PermissionError) as caught:
        only(refuse).run(Box())
    assert caught.value.run.error.attributes == {"needs_auth": True, "cookie": None}


def test_a_variable_may_be_unset_while_secrets_are_looked_for(monkeypatch):
    class Vanishing(dict):
        def __iter__(self):
            return iter(["GONE_API_KEY", *super().__iter__()])

    monkeypatch.setattr("os.environ", Vanishing(ACME_API_KEY="from-the-environment"))
    assert journaled(url="?k=from-the-environment") == {"url": "?k=[redacted]"}
