"""The picture that every run leaves."""

import os
from pathlib import Path
from typing import Any

from agentgraph import AgentGraphError, Run
from agentgraph.cli.errors import UsageError
from agentgraph.cli.output import warn
from agentgraph.view import check_suffix


def default_picture(folder: Path, run_id: str) -> Path:
    """Where the picture goes of a run that works in `folder`."""
    return folder / ".agentgraph" / f"{run_id}.svg"


def checked_picture(path: Path | None) -> Path | None:
    """`path`, unless it could not take a picture, which is best known before a run is spent on it."""
    if path is None:
        return None
    check_suffix(path := path.expanduser())
    nearest = next(place for place in (path, *path.parents) if place.exists())
    fits = nearest.is_file() if nearest == path else nearest.is_dir()
    if not (fits and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"Cannot draw {path}, because of {nearest}. Choose a path that you may write."
        )
    return path


def leave_picture(run: Run[Any], path: Path | None, folder: Path) -> Path | None:
    """Draw the run and give the path. A failure is a warning, since the run itself is safe."""
    try:
        if path is None:
            path = default_picture(folder, run.id)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not (ignore := path.with_name(".gitignore")).exists():
                ignore.write_text("*\n")
        run.draw(path)
    except (OSError, AgentGraphError) as error:
        warn(f"The run's picture was not saved: {error}")
        return None
    return path
