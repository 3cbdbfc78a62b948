"""An agent that keeps notes in its workspace, where they outlast the history."""

from agentgraph import Agent, Workspace, tool

DEFAULT_INPUT = 'Write a note. Its title is "wifi" and its text is "The network is called Orchard".'


def write_note(workspace: Workspace, title: str, text: str) -> str:
    """Save a note under a title, in the place of any earlier note with that title."""
    workspace[title.strip().lower()] = text
    return f"Saved the note {title!r}."


@tool(read_only=True)
def read_note(workspace: Workspace, title: str) -> str:
    """Read the note with this title."""
    missing = f"There is no note {title!r}. The titles are: {sorted(workspace)}"
    return str(workspace.get(title.strip().lower(), missing))


@tool(read_only=True)
def list_notes(workspace: Workspace) -> list[str]:
    """List the titles of all notes."""
    return sorted(workspace)


agent = Agent(
    "auto",
    "You keep the user's notebook. Use your tools to write and read notes.",
    [write_note, read_note, list_notes],
    name="notebook",
)
