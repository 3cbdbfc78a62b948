"""What a search finds. Every store follows this one rule, each with its own index.

A run is found if its text has every word of the search: as part of a word, or as several whole
words that are written together, as "adalovelace" for "Ada Lovelace".
"""

import re
import unicodedata
from collections.abc import Sequence

from agentgraph.errors import GraphError
from agentgraph.support.text import encodable

LONGEST_SEARCH = 1000
SHORTEST_JOINED = 3
_ACCENTS = (*range(0x300, 0x370), *range(0x591, 0x5BE), *range(0x64B, 0x660))
_UNSEEN = "\0\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"
_APOSTROPHES = "'`\u2018\u2019\u201b\u2032\u02b9\u02bb\u02bc"
_PLAIN = {
    **dict.fromkeys([*_ACCENTS, *map(ord, _UNSEEN + _APOSTROPHES)]),
    **str.maketrans("øłđðħŧ\u0131\t\u2010\u2011\u2013", "olddhti ---"),
    **str.maketrans({"æ": "ae", "œ": "oe", "þ": "th"}),
}
_PUNCTUATION = '.:!?"()[]{}«»“”„¿¡。'
_IN_A_WORD = r"[^\r\n -/:-@\[-`{-~]"


def searchable(text: str) -> str:
    """`text` without letter case, accents and apostrophes, and with plain spaces."""
    # Taken apart, an acute accent that stands for an apostrophe would leave a space.
    apart = unicodedata.normalize("NFKD", encodable(text).casefold().replace("\xb4", ""))
    return unicodedata.normalize("NFC", apart.casefold().translate(_PLAIN))


def search_words(search: str) -> list[str]:
    """The words to look for, without the punctuation around them, unless that is all there is."""
    if len(text := searchable(search)) > LONGEST_SEARCH:
        raise GraphError(f"A search has at most {LONGEST_SEARCH:,} characters. Use fewer words.")
    words = [word.strip(_PUNCTUATION) for word in re.split(r"[\s,;、]", text)]
    return list(dict.fromkeys(filter(None, words))) or text.split()


def spaced_out(word: str) -> str:
    """A pattern for whole words that make up `word`. Python and PostgreSQL read it alike."""
    return f"(?<!{_IN_A_WORD}){' *'.join(map(re.escape, word))}(?!{_IN_A_WORD})"


def is_joined(text: str, word: str) -> bool:
    """Whether whole words of `text` make up `word`."""
    return len(word) >= SHORTEST_JOINED and re.search(spaced_out(word), text) is not None


def has_words(text: str, words: Sequence[str]) -> bool:
    """Whether a search for `words` finds this `searchable` text."""
    return all(
        word in text or (word in text.replace(" ", "") and is_joined(text, word)) for word in words
    )
