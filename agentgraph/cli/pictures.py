"""The picture that every run leaves."""

import os
from pathlib import Path
from typing import Any

from agentgraph import AgentGraphError, Run
from agentgraph.cli.errors import UsageError
from agentgraph.cli.output import note, one_line
from agentgraph.view import check_suffix


def default_picture(folder: str, run_id: str) -> Path:
    """Where the picture goes of a run that works in `folder`."""
    return Path(folder, ".agentgraph", f"{run_id}.svg")


def check_picture(path: Path) -> None:
    """Refuse a path that could not take the picture, before a run is spent on it."""
    check_suffix(path)
    nearest = next(place for place in (path, *path.parents) if place.exists())
    fits = nearest.is_file() if nearest == path else nearest.is_dir()
    if not (fits and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"Cannot draw {path}, because of {nearest}. Choose a path that you may write."
        )


def leave_picture(run: Run[Any], path: Path | None, folder: str) -> Path | None:
    """Draw the run and give the path. A failure is a warning, since the run itself is safe."""
    try:
        if path is None:
            path = default_picture(folder, run.id)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not (ignore := path.with_name(".gitignore")).exists():
                ignore.write_text("*\n")
        run.draw(path)
    except (OSError, AgentGraphError) as error:
        note(f"Warning: The run's picture was not saved: {one_line(str(error))}")
        return None
    return path
