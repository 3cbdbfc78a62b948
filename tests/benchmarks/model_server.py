"""A model that calls `add` until the query's number of turns is up, then gives the last sum.

`python -m tests.benchmarks.model_server DELAY` prints its URL and serves until its input closes.
"""

import sys
import time
from collections import deque
from functools import partial

from tests.loopback import Loopback, completion, tool_call


def reply(request, delay):
    messages = request.json["messages"]
    asked_at = max(at for at, message in enumerate(messages) if message["role"] == "user")
    turns = int(messages[asked_at]["content"].split()[-1])
    sums = ["0", *(m["content"] for m in messages[asked_at:] if m["role"] == "tool")]
    time.sleep(delay)
    if len(sums) == turns:
        return completion(sums[-1])
    return completion("", tool_call("add", a=int(sums[-1]), b=len(sums)))


if __name__ == "__main__":
    with Loopback(then=partial(reply, delay=float(sys.argv[1]))) as server:
        server.requests = deque(maxlen=0)  # Long histories would fill the memory.
        print(server.url, flush=True)
        sys.stdin.read()
