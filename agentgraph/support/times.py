"""Lengths of time and moments, as users give them and as people read them."""

from datetime import UTC, datetime, timedelta

from agentgraph.errors import GraphError

Delay = float | timedelta | datetime
_LAST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def moment(delay: Delay, now: float, sign: int = 1) -> float:
    """The Unix time of an aware datetime, or of a length of time after `now`; with -1, before it."""
    if isinstance(delay, datetime):
        if delay.utcoffset() is None:
            raise GraphError(f"{delay} has no time zone. Give it one, as in datetime.now(UTC).")
        at = delay.timestamp()
    elif isinstance(delay, timedelta):
        at = now + sign * delay.total_seconds()
    elif isinstance(delay, int | float) and not isinstance(delay, bool):
        at = now + sign * delay
    else:
        raise GraphError(f"{delay!r} is no time. Give seconds, a timedelta or an aware datetime.")
    if not at < _LAST:
        raise GraphError(f"{delay!r} never comes. Give a time before the year 9999.")
    return max(at, 1.0)


def as_utc(at: float) -> str:
    """A moment in words that mean the same wherever a picture is read."""
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
