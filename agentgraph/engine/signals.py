"""How the engine stops a node. No signal is an `Exception`, so a node's handlers let it pass."""


class Signal(BaseException):
    """What the engine raises through a node's code to stop it."""


class Pause(Signal):
    """The run cannot go on until the questions with these ids are answered.

    With none, a branch is only held back until its node has come to all that it did before.
    `wait` is the label of the node's own question, timer or event that raised this, if one did.
    """

    def __init__(self, waiting: list[str], wait: str | None = None) -> None:
        super().__init__("the run is waiting for an answer; let this exception pass")
        self.waiting = waiting
        self.wait = wait


class Lost(Signal):
    """A call is in a branch that has lost a `ctx.race`. The node never sees this."""


class Stop(Signal):
    """The run was asked to stop, and is at a point where nothing is in doubt."""


class Suspend(Stop):
    """The owner gives the run up between two steps. It stays `running`, for the next owner."""


class Halt(Signal):
    """The run must end with `error`, which no retry, handler or error edge may absorb.

    With `waiting`, it stays paused on those questions instead of failing.
    """

    def __init__(self, error: Exception, waiting: list[str] | None = None) -> None:
        super().__init__(str(error))
        self.error = error
        self.waiting = waiting


class Interrupt(Signal):
    """A stand-in's way to leave its effect with no outcome, as a crash would."""
