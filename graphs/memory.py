"""Memory across threads: notes in your own database, which the model saves and forgets."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from agentgraph import Agent, Context, Deps, Middleware, tool
from agentgraph.models import Message, Request

DEFAULT_INPUT = "Remember that my desk is 120 cm wide."
TABLE = "CREATE TABLE IF NOT EXISTS notes (user, topic, text, PRIMARY KEY (user, topic))"


@dataclass
class Notes:
    """One user's rows. The caller says who that is, and the model cannot."""

    user: str

    def sql(self, statement: str, *values: str) -> list[Any]:
        with closing(sqlite3.connect("notes.db")) as db, db:
            db.execute(TABLE)
            return db.execute(statement, (self.user, *values)).fetchall()

    def read(self) -> dict[str, str]:
        return dict(self.sql("SELECT topic, text FROM notes WHERE user = ? ORDER BY topic"))


@tool(idempotent=True)
def save_note(notes: Deps[Notes], topic: str, text: str) -> str:
    """Keep a fact about the user for later conversations. It replaces any note on that topic."""
    notes.sql("REPLACE INTO notes VALUES (?, ?, ?)", topic, text)
    return "Saved."


@tool(idempotent=True)
def forget_note(notes: Deps[Notes], topic: str) -> str:
    """Forget the note on a topic."""
    notes.sql("DELETE FROM notes WHERE user = ? AND topic = ?", topic)
    return "Forgotten."


class Memory(Middleware[Notes]):
    tools = (save_note, forget_note)

    async def before_model(self, request: Request, ctx: Context[Notes]) -> Request:
        # As an effect, so that an old run replays with the notes that it had.
        if not (notes := await ctx.effect("notes", ctx.deps.read, read_only=True)):
            return request
        known = Message("system", f"Your notes on this user, by topic: {notes}")
        return replace(request, messages=[known, *request.messages])


agent = Agent(
    "auto", "You are a personal assistant.", name="memory", deps=Notes, middleware=[Memory()]
).bind(make=lambda tags: Notes(tags.get("user", "ada")))
