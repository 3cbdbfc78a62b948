"""Checking a tenacity policy before anything runs under it."""

from typing import Any


def policy_problem(retry: Any) -> str | None:
    """What is wrong with a retry policy, as the rest of a sentence about its owner."""
    if retry is None:
        return None
    import tenacity

    if not isinstance(retry, tenacity.BaseRetrying):
        return (
            f"has retry={retry!r}. Give a policy such as "
            "tenacity.Retrying(stop=tenacity.stop_after_attempt(3))."
        )
    if _never_stops(retry.stop):
        return "has a retry policy that never stops. Add stop=tenacity.stop_after_attempt(3)."
    return None


def _never_stops(stop: Any) -> bool:
    import tenacity

    if isinstance(stop, tenacity.stop_any):
        return all(map(_never_stops, stop.stops))
    if isinstance(stop, tenacity.stop_all):
        return any(map(_never_stops, stop.stops))
    limit = getattr(stop, "max_attempt_number", None) or getattr(stop, "max_delay", None)
    return isinstance(stop, type(tenacity.stop_never)) or limit == float("inf")
