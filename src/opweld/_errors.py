"""The exceptions that opweld raises."""


class Error(Exception):
    """The base of every opweld error."""

    __module__ = "opweld"


class SpecError(Error):
    """A spec is wrong. The text holds every diagnostic."""

    __module__ = "opweld"


class BuildError(Error):
    """A project did not compile, or a built library cannot be loaded."""

    __module__ = "opweld"


class ValidationError(Error, ValueError):
    """The arguments of a call break the op's declaration."""

    __module__ = "opweld"


class DispatchError(Error, RuntimeError):
    """A valid call has no kernel, derivative or host that can take it."""

    __module__ = "opweld"


class KernelError(Error, RuntimeError):
    """A kernel called `ctx.fail` or threw."""

    __module__ = "opweld"


class SetupError(BuildError):
    """The work could not start: a path, a compiler or a writable folder is missing."""
