"""What Temporal's SDK raises, which is mostly a dump from its Rust core, in a user's words."""

import re

from agentgraph.support.secrets import redact
from agentgraph.support.text import shorten

# The first pattern that is found gives the cause and the fix.
_EXPLANATIONS = {
    r"ConnectionRefused|Connection refused": (
        "nothing listens there. "
        "Check the address, or start a server for a trial with `temporal server start-dev`."
    ),
    r"dns error": "its host name is unknown. Check the address.",
    r"Namespace (\S+) (?:is|was) not found": (
        r"it has no namespace '\1'. Create it, or correct TEMPORAL_NAMESPACE."
    ),
    r"Certificate": "a TLS certificate was refused. Check the TEMPORAL_TLS_* settings.",
    r"InvalidMessage|tls handshake": (
        "it does not answer in TLS, which an API key turns on. "
        "For a server without TLS, set TEMPORAL_TLS=false."
    ),
    r"Unauthenticated|PermissionDenied|unauthorized": (
        "it refused the credentials. Check TEMPORAL_API_KEY and TEMPORAL_NAMESPACE."
    ),
    r"tcp connect error|TimedOut|[Tt]imeout": (
        "it does not answer. Check the address, and that the server is up."
    ),
    r"Failed client connect": (
        "what answers there does not speak Temporal's protocol. Give its gRPC port, usually 7233, "
        "and not its web UI's. For a server that needs TLS, set TEMPORAL_TLS=true."
    ),
}


def explain(error: Exception) -> str:
    """The cause of `error` and its fix, to follow a colon."""
    text = redact(" ".join(str(error).split()))
    for pattern, explanation in _EXPLANATIONS.items():
        if found := re.search(pattern, text):
            return found.expand(explanation)
    quoted = re.search(r'message: "([^"]+)"', text)
    cause = shorten(quoted[1] if quoted else text, 300).rstrip(".")
    return f"{cause}. Check the server, the address and the TEMPORAL_* settings."
