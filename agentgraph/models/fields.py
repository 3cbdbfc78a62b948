"""What the parts of a message are made of."""

from typing import Annotated

from pydantic import ConfigDict, GetPydanticSchema
from pydantic_core import core_schema

from agentgraph.support.text import encodable

_TEXT = core_schema.json_or_python_schema(
    json_schema=core_schema.str_schema(),  # JSON cannot hold a lone surrogate
    python_schema=core_schema.no_info_before_validator_function(
        lambda value: encodable(value) if isinstance(value, str) else value,
        core_schema.str_schema(),
    ),
)
Text = Annotated[str, GetPydanticSchema(lambda *_: _TEXT)]
CONFIG = ConfigDict(extra="forbid", defer_build=True)
