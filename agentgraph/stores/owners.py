"""Telling whether the owner of a run on this machine is alive."""

import uuid
from pathlib import Path

from filelock import FileLock, Timeout


class Owners:
    """Each open store that advances runs holds a file lock, under a name that its claims carry.

    The system frees that lock the moment its process dies. Unlike a process id, it is never reused
    and means the same in every container that shares the folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._me = uuid.uuid4().hex
        self._mine = self._lock(self._me)

    def _lock(self, name: str) -> FileLock:
        return FileLock(self._folder / name, mode=0o600, thread_local=False)

    def enrol(self) -> str:
        """This store's name as an owner, which counts as alive from now until `close`."""
        if not self._mine.is_locked:
            self._mine.acquire()
        return self._me

    def is_me(self, owner: str | None) -> bool:
        """Whether `owner` is this store."""
        return owner == self._me

    def is_alive(self, owner: str) -> bool:
        """Whether another store of that name is still open."""
        if not (owner.isalnum() and (self._folder / owner).exists()):
            return False
        try:
            with self._lock(owner).acquire(blocking=False):
                pass
        except Timeout:
            return True
        (self._folder / owner).unlink(missing_ok=True)
        return False

    def close(self) -> None:
        """Stop counting as alive."""
        if self._mine.is_locked:
            self._mine.release()
            (self._folder / self._me).unlink(missing_ok=True)
