"""How threads and processes share a SQLite file: connections, the log, wiping, and who is alive."""

from __future__ import annotations

import logging
import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from agentgraph.errors import AgentGraphError, StoreError
from agentgraph.stores.search import is_joined
from agentgraph.stores.sqlite_schema import prepare

T = TypeVar("T")
_ROWS_BETWEEN_LOOKS = 16  # at the size of the log
_QUICK_MEGABYTES = 8
BUSY_SECONDS = 10.0
LOG_BYTES = 4 * 2**20

# On macOS only a full fsync reaches the disk. Checkpoints are left to `checkpoint`.
_SETTINGS = f"""
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = ON;
PRAGMA fullfsync = ON;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = {LOG_BYTES};
"""
_ADVICE = {
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space, then recover the run",
    sqlite3.SQLITE_IOERR: "cannot be written; the disk may be full. Fix that, then recover the run",
    sqlite3.SQLITE_BUSY: "is locked by another program. Close that program and try again",
    sqlite3.SQLITE_NOTADB: "is not an agentgraph store. Choose another file",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a copy",
    sqlite3.SQLITE_READONLY: "is read-only. Check its permissions and its folder's",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that it is a file that you may write",
}


def explain(error: sqlite3.Error | OSError, path: Path) -> StoreError:
    """Turn an error of SQLite's into one that names the cause and the fix."""
    advice = _ADVICE.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "cannot be used")
    return StoreError(f"The store {path} {advice} ({error}).")


def _check_library() -> None:
    """Raise if Python's SQLite cannot make the index of trigrams, before any file is touched."""
    with closing(sqlite3.connect(":memory:")) as db:
        options = db.execute("PRAGMA compile_options").fetchall()
    is_old = sqlite3.sqlite_version_info < (3, 34)
    if is_old or ("ENABLE_FTS5",) not in options:
        raise StoreError(
            f"This Python's SQLite, {sqlite3.sqlite_version}, "
            f"{'is too old' if is_old else 'lacks FTS5'}. A store needs 3.34 or later with FTS5. "
            "Use a Python that has one, as from python.org, uv or conda, or use PostgreSQL."
        )


def connect(path: Path, locks: Path) -> sqlite3.Connection:
    """Open the store, making it if need be. Someone else's file is left as it was."""
    _check_library()
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.parent.name == ".agentgraph":
            (path.parent / ".gitignore").write_text("*\n")
        # Never reopen it by hand: closing any descriptor drops this process's SQLite locks.
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
    db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        prepare(db, path, locks)
        db.executescript(_SETTINGS)
        db.create_function("is_joined", 2, is_joined, deterministic=True)
    except BaseException:
        db.close()
        raise
    return db


def checkpoint(db: sqlite3.Connection, path: Path) -> None:
    """Move the write-ahead log into the file, once it has outgrown `LOG_BYTES`.

    Before SQLite 3.51.3, a checkpoint that begins just as another connection restarts the log can
    lose commits. So `db` holds the write lock, which a restart needs, while a second one does it.
    """
    # The commit before this one stands, so a failure here is left for the next write to meet.
    with suppress(sqlite3.Error, OSError):
        if os.stat(f"{path}-wal").st_size > LOG_BYTES:  # noqa: PTH116  (making a Path costs more)
            with db, closing(sqlite3.connect(path, isolation_level=None)) as other:
                db.execute("BEGIN IMMEDIATE")
                other.executescript("PRAGMA fullfsync = ON; PRAGMA wal_checkpoint(PASSIVE);")


@dataclass(slots=True, eq=False)
class _Write:
    work: Callable[[sqlite3.Connection], Any]
    sync: bool
    outcome: tuple[Any, AgentGraphError | None] | None = None


class SharedConnection:
    """A connection that threads share. Writes that wait for it together are committed together."""

    def __init__(self, path: Path, locks: Path) -> None:
        try:
            self.db = connect(path, locks)
        except (sqlite3.Error, OSError) as error:
            raise explain(error, path) from None
        self._path = path
        self._rewriting = partial(FileLock, locks / "rewrite.lock", mode=0o600)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.is_closed = False
        self._syncing: bool | None = None
        self._next_look = 0
        self._waiting: dict[_Write, None] = {}

    @contextmanager
    def transaction(
        self, mode: str = "IMMEDIATE", sync: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """A transaction of its own. With `sync`, it survives a power cut."""
        with self.statement(sync) as db:
            with db:
                self._begin(f"BEGIN {mode}")
                yield db
            if mode == "IMMEDIATE":
                self._tend_log()

    @contextmanager
    def statement(self, sync: bool = False) -> Iterator[sqlite3.Connection]:
        """The connection, for this thread alone and outside any transaction."""
        self._refuse_fork()
        with self._lock:
            try:
                self._prepare(sync)
                yield self.db
            except (sqlite3.Error, OSError) as error:
                raise explain(error, self._path) from None

    def _begin(self, statement: str) -> None:
        """Begin a transaction. If another store is rewriting the file, wait however long that takes."""
        try:
            self.db.execute(statement)
        except sqlite3.OperationalError:
            try:
                self._rewriting().acquire(blocking=False).lock.release()
            except Timeout:
                with self._rewriting():
                    self.db.execute(statement)
            else:
                raise

    def rewrite(self) -> None:
        """Make the file anew from its rows, and empty the log.

        `secure_delete` is not enough: a row that has moved may have left a copy in its old page.
        """
        with self.statement(sync=True) as db, self._rewriting():
            # Until the index is merged, it has a deleted run's trigrams beside notes to skip them.
            db.executescript("INSERT INTO trigrams (trigrams) VALUES ('optimize'); VACUUM")
            is_empty = any(_empty_log(db) for _ in range(2))
        if not is_empty:
            raise StoreError(f"Another program is reading {self._path}. Let it finish.")

    def _prepare(self, sync: bool) -> None:
        if self.is_closed:
            raise StoreError(f"The store {self._path} is closed. Use it inside its `with` block.")
        self.db.rollback()  # what a Ctrl-C left open
        if sync != self._syncing:
            self._syncing = None
            self.db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncing = sync

    def _tend_log(self) -> None:
        if self.db.total_changes >= self._next_look:
            self._next_look = self.db.total_changes + _ROWS_BETWEEN_LOOKS
            checkpoint(self.db, self._path)

    def write(self, work: Callable[[sqlite3.Connection], T], sync: bool) -> T:
        """Do `work` in a transaction, and an fsync, that it shares with all other waiting writes.

        It may raise an `AgentGraphError`, but only before it changes anything.
        """
        self._refuse_fork()
        mine = _Write(work, sync)
        self._waiting[mine] = None
        try:
            with self._lock:
                if mine.outcome is None:
                    self._commit([write for write in list(self._waiting) if write.outcome is None])
        finally:
            del self._waiting[mine]
        assert mine.outcome is not None
        value, error = mine.outcome
        if error:
            raise error
        return value  # type: ignore[no-any-return]

    def _commit(self, batch: list[_Write]) -> None:
        # If this fails, the others are still waiting, and each tries for itself.
        outcomes: list[tuple[Any, AgentGraphError | None]] = []
        try:  # not through `transaction`, whose generator would cost a tenth of a step
            self._prepare(batch[0].sync or (len(batch) > 1 and any(write.sync for write in batch)))
            with self.db as db:
                self._begin("BEGIN IMMEDIATE")
                for write in batch:
                    try:
                        outcomes.append((write.work(db), None))
                    except AgentGraphError as error:
                        outcomes.append((None, error))
            self._tend_log()
        except (sqlite3.Error, OSError) as error:
            raise explain(error, self._path) from None
        for write, outcome in zip(batch, outcomes, strict=True):
            write.outcome = outcome

    def _refuse_fork(self) -> None:
        if os.getpid() != self._pid:
            raise StoreError(
                f"The store {self._path} was opened before a fork. Open it in each process."
            )

    def close(self) -> None:
        """Close it, once any transaction has ended."""
        with self._lock:
            self.is_closed = True
            self.db.close()


def _empty_log(db: sqlite3.Connection) -> bool:
    """Try to, for as long as `db` waits for a lock. Another's checkpoint makes it fail at once."""
    is_busy, pages, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_busy and pages < 0:
        time.sleep(1)
    return not is_busy


class Wiper:
    """Rewrites a store's file, so that nothing deleted is left in it.

    A mark beside the locks says that this is owed, so whoever opens the store after a crash does it.
    """

    def __init__(self, path: Path, locks: Path, writer: SharedConnection) -> None:
        self._path = path
        self._writer = writer
        self._mark = locks / "wipe-is-owed"
        self._lock_file = partial(FileLock, locks / "wipe.lock", mode=0o600)
        self._timer: threading.Timer | None = None
        if self._mark.exists():
            self._wipe_later()

    @contextmanager
    def erasing(self, wait: bool) -> Iterator[None]:
        """See `Backend.erasing`."""
        with self._lock_file():
            was_owed = self._mark.exists()
            self._mark.touch(mode=0o600)
            try:
                yield
            except AgentGraphError:  # nothing was deleted
                if not was_owed:
                    self._mark.unlink()
                raise
            try:
                if wait or self._megabytes() < _QUICK_MEGABYTES:
                    self._wipe()
            except StoreError as error:
                if wait:
                    raise StoreError(
                        f"The runs are deleted, but their text may still be in the files. {error} "
                        "The wipe is tried again while the store is open."
                    ) from None
            finally:
                self._wipe_later()

    def _wipe(self) -> None:
        self._writer.rewrite()
        self._mark.unlink()

    def _megabytes(self) -> float:
        return self._path.stat().st_size / 2**20

    def _wipe_later(self) -> None:
        """Wipe after a second for each megabyte, so that wiping takes a small share of the time."""
        if self._timer is None and self._mark.exists():
            self._timer = threading.Timer(max(self._megabytes(), 1), self._wipe_if_owed)
            self._timer.daemon = True
            self._timer.start()

    def _wipe_if_owed(self) -> None:
        with suppress(OSError), self._lock_file():  # the store may have been removed
            if self._writer.is_closed:
                return
            try:
                if self._mark.exists():
                    self._wipe()
            except StoreError as error:
                logging.getLogger("agentgraph").warning("Deleted runs are not yet wiped: %s", error)
            self._timer = None
            self._wipe_later()

    def close(self) -> None:
        """Leave any wipe that is owed to the next store."""
        if timer := self._timer:
            timer.cancel()


class Owners:
    """Tells whether the owner of a run is alive.

    Each open store that advances runs holds a file lock, under a name that its claims carry.
    The system frees that lock the moment its process dies. Unlike a process id, it is never reused
    and means the same in every container that shares the folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._me = uuid.uuid4().hex
        self._mine = self._lock(self._me)
        self._claims: dict[str, int] = {}  # the token of each run that this store owns
        self._claims_lock = threading.RLock()
        self._alive: dict[str, bool] = {}

    def _lock(self, name: str) -> FileLock:
        return FileLock(self._folder / name, mode=0o600, thread_local=False)

    def enrol(self) -> str:
        """This store's name as an owner, which counts as alive from now until `close`."""
        if not self._mine.is_locked:
            self._mine.acquire()
        return self._me

    @contextmanager
    def claiming(self, run_id: str) -> Iterator[Callable[[int], int]]:
        """Give a function that notes a claim's token before its commit. An error forgets the claim."""
        noted = []

        def note(token: int) -> int:
            noted.append(token)
            with self._claims_lock:
                self._claims[run_id] = token
            return token

        try:
            yield note
        except BaseException:
            if noted:
                self.forget(run_id, noted[0])
            raise

    def forget(self, run_id: str, token: int) -> None:
        """Note that a claim of this store's has ended."""
        with self._claims_lock:
            if self._claims.get(run_id) == token:
                del self._claims[run_id]

    def is_owned(self, run_id: str, owner: str | None) -> bool:
        """Whether a run with this `owner` in its row has a live one. It tries each lock only once."""
        if not owner or owner == self._me:
            return bool(owner) and run_id in self._claims
        if (is_alive := self._alive.get(owner)) is None:
            is_alive = self._alive[owner] = self._is_alive(owner)
        return is_alive

    def look_anew(self) -> None:
        """Have `is_owned` try each lock again."""
        self._alive.clear()

    def _is_alive(self, owner: str) -> bool:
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
