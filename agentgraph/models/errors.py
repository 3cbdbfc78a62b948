"""What went wrong with a request: its code, whether a retry can help, and what to tell the user."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from agentgraph.errors import ModelError
from agentgraph.models.json_values import Json, as_dict, as_dicts, as_text, json_or_text, to_text
from agentgraph.support.secrets import MASK, redact
from agentgraph.support.text import shorten, visible

TOOL_USE_FAILED = "tool_use_failed"
TOO_LONG = "context_length_exceeded"
NO_CREDIT = "insufficient_quota"
_LONGEST_WAIT = 120
_LONGEST_DETAIL = 400
# An Azure client's access tokens are known only to itself.
_WEB_TOKEN = re.compile(r"\beyJ[\w-]+\.[\w.-]+")
_WRONG_URL_STATUSES = (301, 302, 303, 307, 308, 404)
_RETRYABLE_STATUSES = (408, 409, 429)
_RETRYABLE_CODES = re.compile(
    r"server_error|rate_limit|overloaded|timeout|unavailable|internal|api_error"
)
# Few providers have a code for these errors. One whose code, type or words match gets OpenAI's.
_SAYS_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|request.too.large"
    r"|(prompt|input) is too long|prompt exceeds max|content\W+string too long"
    r"|input token count.{0,40} exceeds|number of tokens allowed|input tokens exceeded"
    r"|maximum (context|prompt|model) length|exceed\w* (\w+ ){0,2}context (length|limit|size|window)"
    r"|reduce the length of the messages|exceeded model token limit",
    re.I,
)
_SAYS_NO_CREDIT = re.compile(
    r"insufficient_quota|billing_(error|hard_limit)|credit.balance.(is too low|exhausted)"
    r"|(spend|usage)_limit_(exceeded|reached)|reached your specified .{0,20}usage limits"
    r"|exceeded_current_quota|ServiceQuotaExceeded|insufficient balance|enable billing",
    re.I,
)


@dataclass(eq=False)
class RequestError(Exception):
    """A failed request. Its text may hold a key, so only `to_error()` leaves this package.

    `generation` is what the model wrote, where Groq quotes that in its error.
    """

    problem: str
    detail: str = ""
    fix: str = ""
    status: int | None = None
    code: str | None = None
    retryable: bool = False
    retry_after: float = 0
    generation: str = ""

    def to_error(self, address: str, key_fix: str) -> ModelError:
        """The `ModelError` for the server at `address`. `key_fix` is the advice for a 401."""
        # Redact first: a key that was cut in two is no longer recognised.
        words = _WEB_TOKEN.sub(MASK, redact(self.detail)).split()
        detail = shorten(" ".join(words), _LONGEST_DETAIL).rstrip(".")
        fix = key_fix if self.status == 401 else self.fix
        line = f"{address} {self.problem}{detail and ': '}{detail}. {fix}".strip()
        return ModelError(
            visible(redact(line)),
            status=self.status,
            code=self.code and redact(self.code),
            retryable=self.retryable,
        )


def ended_early() -> RequestError:
    """The failure of a stream that stopped before its reply was complete."""
    return RequestError("ended its reply early", fix="Try again.", retryable=True)


def timed_out() -> RequestError:
    """The failure of a server that sent nothing of its reply for too long."""
    return RequestError(
        "did not answer in time", fix="Try again, or raise timeout.", retryable=True
    )


def broke_off(reason: str) -> RequestError:
    """The failure of a reply that the server gave up on."""
    return RequestError("broke off its reply", reason, "Try again.", retryable=True)


def malformed(text: str) -> RequestError:
    """The failure of a body or an event that is not the JSON it should be."""
    return RequestError("sent malformed JSON", text, retryable=True)


def not_a_reply(body: str) -> RequestError:
    """The failure of a 200 whose body is something else, such as a web page."""
    if not body.strip():
        return ended_early()
    fix = "Check that the base URL is that of this model's API. Of those like OpenAI's, most end in /v1."
    return RequestError("sent something that is not a model's reply", body, fix)


def http_failure(status: int, headers: Mapping[str, str], body: str) -> RequestError:
    """The failure of a response with an error status."""
    value = json_or_text(body)
    # Gemini wraps its error in a list.
    document = next(iter(as_dicts(value)), as_dict(value)) or {"message": body}
    if kind := headers.get("x-amzn-errortype"):  # Bedrock's body has only words
        document = {"code": kind.partition(":")[0]} | document
    failure = reported_failure(document, status)
    failure.retry_after = _retry_after(headers) or _retry_delay(document)
    if (verdict := headers.get("x-should-retry")) in ("true", "false"):
        failure.retryable = verdict == "true"
    if failure.retryable and failure.retry_after > _LONGEST_WAIT:
        failure.retryable = False
        failure.fix = f"It asks you to wait {failure.retry_after:.0f} seconds."
    return failure


def raise_if_error(document: Json) -> None:
    """Raise the error that a body or an event holds, in spite of its status 200."""
    if document.get("error") or "error" in (document.get("type"), document.get("object")):
        raise reported_failure(document)


def reported_failure(document: Json, status: int | None = None) -> RequestError:
    """The failure that an error document describes, whether nested under `error` or flat."""
    error = as_dict(document.get("error")) or document
    said = error.get("message") or error.get("error") or error.get("detail") or error
    detail = "" if error == {"message": ""} else as_text(said) or to_text(said)
    # OpenRouter keeps the words of the provider behind it apart.
    if upstream := as_text(as_dict(error.get("metadata")).get("raw")):
        detail += f" ({upstream})"
    code = None if error.get("code") is None else str(error["code"])
    if "code" not in error and error is not document:  # as Anthropic's
        code = as_text(error.get("type")) or None
    kind = f"{code} {error.get('type')}"
    problem = f"answered {status}" if status else "reported an error"
    status = status or _status_in(error.get("status_code"), code)
    if status == 400 and re.search("API key (not valid|expired)", detail):  # as Gemini says it
        status = 401
    # Claude names a spend cap only in `details`.
    signs = f"{kind} {as_dict(error.get('details')).get('error_code')} {detail}"
    if status == 413 or _SAYS_TOO_LONG.search(signs):
        code, retryable = TOO_LONG, False
    elif status == 402 or _SAYS_NO_CREDIT.search(signs) or _is_daily_quota(error):
        code, retryable = NO_CREDIT, False
    elif code == TOOL_USE_FAILED:
        retryable = True
    elif status:
        retryable = status in _RETRYABLE_STATUSES or status >= 500
    else:
        retryable = bool(_RETRYABLE_CODES.search(kind))
    return RequestError(
        "refused the API key" if status == 401 else problem,
        detail,
        _fix(status, code, detail),
        status,
        code,
        retryable,
        generation=as_text(error.get("failed_generation")),
    )


def _status_in(*values: object) -> int | None:
    return next((int(str(v)) for v in values if re.fullmatch(r"[45]\d\d", str(v))), None)


def _is_daily_quota(error: Json) -> bool:
    """Whether Gemini says that a quota is spent until tomorrow. It still names a short delay."""
    spent = (v for part in as_dicts(error.get("details")) for v in as_dicts(part.get("violations")))
    return any("PerDay" in as_text(violation.get("quotaId")) for violation in spent)


def _fix(status: int | None, code: str | None, detail: str) -> str:
    if code == NO_CREDIT:
        return "Add credit to the account, or raise its limit."
    if code == TOO_LONG:
        return "Shorten the history, or use a model with a longer context."
    if "v1/responses" in detail and status in (400, 404):
        return 'Use OpenAIResponses, or "openai-responses:NAME".'
    return "Check the model's name and the base URL." if status in _WRONG_URL_STATUSES else ""


def _retry_delay(document: Json) -> float:
    """The seconds to wait, which Gemini gives only in the body."""
    for detail in as_dicts(as_dict(document.get("error")).get("details")):
        if delay := re.fullmatch(r"(\d{1,9}(\.\d+)?)s", as_text(detail.get("retryDelay"))):
            return float(delay[1])
    return 0


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds to wait, which a server gives in milliseconds, in seconds or as a date."""
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        value = headers.get(name, "")
        try:
            date = parsedate_tz(value)
            seconds = mktime_tz(date) - time.time() if date else float(value) * unit
        except (ValueError, OverflowError):
            continue
        if math.isfinite(seconds):
            return max(seconds, 0)
    return 0
