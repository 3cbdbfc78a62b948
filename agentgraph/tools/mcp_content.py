"""An MCP tool's result as text and images for a model."""

import json

from mcp import types

from agentgraph.errors import MCPError
from agentgraph.models.messages import Image
from agentgraph.support.secrets import redact
from agentgraph.support.text import visible
from agentgraph.tools.mcp_tools import Content

# A provider refuses a whole request over an image of another type, and it would stay in the history.
_IMAGE_TYPES = {"image/png", "image/jpeg", "image/gif", "image/webp"}


def content_of(result: types.CallToolResult) -> Content:
    """The text of `result`, followed by its images if it has any. An error result raises."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str) and part]
    images = [part for part in parts if isinstance(part, Image)]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = redact("\n".join(texts))
    if result.is_error:
        raise MCPError(visible(text) or "The tool failed, and the server gave no reason.")
    return [text, *images] if images else text


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _binary(block.data, block.mime_type, block.type)
        case types.ResourceLink():
            about = f": {block.description}" if block.description else ""
            return f"[link to {block.name} at {block.uri}{about}]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[resource {resource.uri}]\n{resource.text}"
    return _binary(resource.blob, resource.mime_type or "binary", f"resource {resource.uri}")


def _binary(base64: str, media_type: str, what: str) -> str | Image:
    if base64 and media_type.lower() in _IMAGE_TYPES:
        return Image(f"data:{media_type.lower()};base64,{base64}")
    return f"[{what}: {media_type}, {len(base64.rstrip('=')) * 3 // 4} bytes, not shown]"


def _repeats(structured: object, texts: list[str]) -> bool:
    """Whether the text already holds the data. Most servers send both; some send only a summary."""
    values = [_parsed(text) for text in texts]
    forms: list[object] = [*texts, *values, texts, values] if texts else []
    # Servers wrap a value that is no object in one with a single key, such as "result".
    wrapped = list(structured.values()) if isinstance(structured, dict) else []
    return structured in forms or (len(wrapped) == 1 and wrapped[0] in forms)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
