"""Drafts of a reply's next tokens. Here a token is a byte, so no model is needed."""

import pytest

llguidance = pytest.importorskip("llguidance", reason="needs the local extra")


def draft(text, grammar):
    from agentgraph.models.local.generator import Drafter

    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), f"start: {grammar}")
    drafted = bytes(Drafter(text.encode()).draft(matcher)).decode()
    assert not matcher.is_stopped()
    return drafted


def test_it_goes_on_as_the_same_text_did_before_but_not_for_ever():
    drafted = draft("The quick brown fox jumps over a lazy dog. The quick", "/.*/")
    assert drafted.startswith(" brown") and "dog" not in drafted
    assert draft("abcdefg", "/.*/") == ""


def test_it_keeps_to_the_grammar_and_takes_what_that_forces():
    assert draft("total=7 total=x total=", '/[0-9]/ " euros"') == "7 euros"
