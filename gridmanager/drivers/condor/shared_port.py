"""Tells a schedd that is dead behind its shared port from one that is slow. The bindings give one error for both."""

import socket
from urllib.parse import urlsplit

from gridmanager.bindings import cedar
from gridmanager.core.failures import Cause, Failure

HANGS_UP_WITHIN = 2.0  # Seconds.
NOT_RUNNING = Failure(Cause.REFUSED, "its schedd isn't running, though its shared port answers")


def has_no_schedd(address: str) -> bool:
    """A schedd that gets the connection waits for a command. A shared port that can't pass it on closes it."""
    if "CCBID=" in address or "PrivNet=" in address:  # It isn't reached at this address.
        return False
    try:
        parts = urlsplit("//" + address.strip("<>"))
        if not (routing := cedar.routing(address)) or not parts.port:
            return False
        with socket.create_connection((parts.hostname, parts.port), HANGS_UP_WITHIN) as connection:
            connection.sendall(routing)
            return not connection.recv(1)
    except (OSError, ValueError):
        return False
