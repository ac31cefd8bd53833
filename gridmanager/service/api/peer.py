"""Who is at the other end of the control socket, as the kernel reports it."""

import socket
import struct

_PEER = struct.Struct("3i")


def peer_uid(connection: socket.socket) -> int:
    return int(_PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))[1])
