"""One run as one file of JSON Lines."""

import re
from pathlib import Path

from agentgraph.errors import StoreError
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.journal.reading import decode_lines, fold, standalone_lines


def write_journal(record: Record, path: Path) -> None:
    """Write a file that its owner alone can read, like the store that it comes from."""
    content = b"".join(line + b"\n" for line in standalone_lines(record))
    try:
        path.touch(mode=0o600)
        if path.is_file():  # and not, say, /dev/stdout
            path.chmod(0o600)
        path.write_bytes(content)
    except OSError as error:
        raise StoreError(f"{path} cannot be written: {error.strerror}.") from None


def read_journal(path: Path) -> Record:
    """The run in a file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StoreError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or export it again."
        ) from None
    lines = [line.encode() for line in text.split("\n") if line.strip()]
    record = fold(*decode_lines(lines, str(path)), Inheritance(), str(path))
    if not re.fullmatch("[0-9a-f]{16}", record.id):
        raise StoreError(f"{path} is damaged: its run_id is not 16 hex digits. Export it again.")
    if record.start.parent and record.start.parent.events:
        raise StoreError(f"{path} builds on another run. Export it with `agentgraph export`.")
    return record
