"""Keys and names in an agent's journal. Agents write them, and views and backtests read them."""

import re
from typing import NamedTuple

HAND_OVER = "hand over "
"""With a call's key, the key of the effect that gives the call to a chat front end."""
FRONT_END = "front end "
"""With a call's id, the name of the event that brings the result of a front end's own tool."""
GIVEN = "given to the page "
"""With a call's id, the name of an event that no node reads: a server has sent that call out."""
_KEY = re.compile(r"(?:^|/)([^/]+)\.((?:before|after)_(?:model|tool))\((.*?)\)(?:/(.*))?$")


class HookKey(NamedTuple):
    """The `method` of the middleware `rule`, for the model call or tool call with the key `subject`.

    As a string it is the key of the note on what the method did. The method's own effects have that
    as a prefix, before their `inner` key.
    """

    rule: str
    method: str
    subject: str
    inner: str | None = None

    def __str__(self) -> str:
        return f"{self.rule}.{self.method}({self.subject})"


def hook_key_in(key: str) -> HookKey | None:
    """The parts of an effect's key, if the effect is middleware's."""
    match = _KEY.search(key)
    return match and HookKey(*match.groups())
