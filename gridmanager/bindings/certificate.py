"""Reads a daemon's host certificate, which the bindings check but never show.

This speaks CEDAR as far as the TLS handshake inside it. It sends no credential and no command.
"""

import socket
import ssl
from typing import IO
from urllib.parse import urlsplit

import htcondor2
from cryptography import x509

from gridmanager.bindings.cedar import HEADER, message, routing

PATIENCE = 5.0  # Seconds for each exchange.
LARGEST_MESSAGE = 2**20
_AUTHENTICATE, _DO_NOTHING_AS_WRITER = 60010, 60021
_METHODS = 256 | 4096  # SSL and SCITOKENS.
_FINE, _RECEIVING = 0, 2
_MOST_ROUNDS = 4


def fetch(address: str) -> x509.Certificate:
    """Raises OSError or ValueError."""
    place = urlsplit("//" + address.strip("<>"))
    with socket.create_connection((place.hostname, place.port or 0), PATIENCE) as link, link.makefile("rb") as replies:
        offer = _offer()
        link.sendall(routing(address) + message(_AUTHENTICATE, len(offer), *offer, "", ""))
        _receive(replies)
        link.sendall(message(_METHODS))
        if not int.from_bytes(_receive(replies)) or int.from_bytes(_receive(replies)) != _FINE:
            raise ValueError("it offers no TLS")
        link.sendall(message(_FINE))

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The bindings have judged it already.
        tls = context.wrap_bio(incoming := ssl.MemoryBIO(), outgoing := ssl.MemoryBIO())
        for _ in range(_MOST_ROUNDS):
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                link.sendall(message(_RECEIVING, outgoing.pending, outgoing.read()))
                incoming.write(_receive(replies)[16:])  # After its status and length.
            else:
                break
        return x509.load_der_x509_certificate(tls.getpeercert(binary_form=True) or b"")


def _offer() -> list[str]:
    texts = {
        **dict.fromkeys(("Authentication", "OutgoingNegotiation"), "REQUIRED"),
        **dict.fromkeys(("Encryption", "Integrity"), "OPTIONAL"),
        "AuthMethods": "SCITOKENS,SSL",
        "CryptoMethods": "AES,BLOWFISH,3DES",
        "NewSession": "YES",
        "Enact": "NO",
        "RemoteVersion": htcondor2.version(),
    }
    return [f"Command = {_DO_NOTHING_AS_WRITER}", *(f'{name} = "{text}"' for name, text in texts.items())]


def _receive(replies: IO[bytes]) -> bytes:
    body, last = b"", False
    while not last:
        if len(header := replies.read(HEADER.size)) < HEADER.size:
            raise ValueError("it hung up")
        last, size = HEADER.unpack(header)
        if len(body) + size > LARGEST_MESSAGE:
            raise ValueError("it says too much")
        body += replies.read(size)
    return body
