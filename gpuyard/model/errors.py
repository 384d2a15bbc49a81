"""The errors that are shown to users. Any other exception is a bug, and keeps its traceback."""


class GpuyardError(Exception):
    """A request was refused or could not be carried out. The message says what to do."""

    exit_code = 125


class BadInput(GpuyardError, ValueError):
    """An argument, a setting or a file is malformed, whatever the cluster holds."""

    exit_code = 2


class Unavailable(GpuyardError):
    """A master or worker is out of reach. The same request may work later."""


class NotLeading(Unavailable):
    """This master is a standby, or has lost its database. Another master may be the leader."""


class Denied(GpuyardError):
    """The token is not, or is no longer, one of this cluster's."""


class Forbidden(GpuyardError):
    """The token is valid, but its holder is not allowed to do this."""


class NotFound(GpuyardError):
    """The application, worker or other object that the request names does not exist."""


class DuplicateWorker(GpuyardError):
    """Another running daemon has this worker's identity, so one work folder is a copy."""
