"""Delegates a proxy to an ARC CE. The site makes a key, we sign for it, and no private key travels."""

import hashlib
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.drivers.arc.connection import body
from gridmanager.drivers.arc.names import REMOTE_ID
from gridmanager.drivers.arc.rest import Rest

CLOCK_SKEW = timedelta(minutes=5)
_PROXY_INFO = x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14")  # RFC 3820.
_INHERIT_ALL = bytes.fromhex("300a06082b06010505071501")  # A policy.
_INTEGER, _SEQUENCE = 0x02, 0x30  # Tags in DER.
_VERSION = slice(8, 11)  # In a request's DER.


class Delegator:
    """The `driver_state` has the id of the delegation that a resource's jobs share, and a digest of what it holds."""

    def __init__(self, rest: Rest, proxy: bytes, driver_state: str) -> None:
        self._rest, self._proxy, self._digest = rest, proxy, hashlib.sha256(proxy).hexdigest()[:16]
        self._shared, _, sent = driver_state.partition(" ")
        self._fresh = {self._shared} if sent == self._digest else set()
        self.driver_state = driver_state

    def shared(self) -> str:
        """The id for new jobs."""
        if self._shared and self._rest.has_delegation(self._shared):
            self.renew(self._shared)
            return self._shared
        with self._rest.connection.stream("POST", "/delegations?action=new") as reply:
            self._shared, request = str(reply.headers.get("Location", "")).rpartition("/")[2], body(reply)
        if not REMOTE_ID.fullmatch(self._shared):
            raise CallError(Failure(Cause.CUT_SHORT, "the site gave the delegation no id"))
        self._complete(self._shared, request)
        return self._shared

    def renew(self, delegation: str) -> None:
        if delegation not in self._fresh:
            self._complete(delegation, self._rest.connection.ask("POST", f"/delegations/{delegation}?action=renew"))

    def _complete(self, delegation: str, request: bytes) -> None:
        chain = signed(request, self._proxy)
        self._rest.connection.ask("PUT", f"/delegations/{delegation}", "application/x-pem-file", content=chain)
        self._fresh.add(delegation)
        if delegation == self._shared:
            self.driver_state = f"{delegation} {self._digest}"


def signed(request: bytes, proxy: bytes) -> bytes:
    """A proxy for the request's key, with the life and the rights of `proxy`, and then the chain that backs it."""
    try:
        der = bytearray(ssl.PEM_cert_to_DER_cert(request.decode().strip().replace(" REQUEST-----", "-----")))
        der[_VERSION] = der[_VERSION].replace(b"\x02\x01\x02", b"\x02\x01\x00")  # ARC 6 names one that doesn't exist.
        public = x509.load_der_x509_csr(bytes(der)).public_key()
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm):
        raise CallError(Failure(Cause.CUT_SHORT, "the site's request for a delegation can't be read")) from None
    try:
        key = serialization.load_pem_private_key(proxy, None, unsafe_skip_rsa_key_validation=True)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
        raise CallError(Failure(Cause.REJECTED, "the proxy's key can't sign a delegation"))
    chain, serial = x509.load_pem_x509_certificates(proxy), x509.random_serial_number() % 2**63 + 1
    own_name = x509.RelativeDistinguishedName([x509.NameAttribute(x509.NameOID.COMMON_NAME, str(serial))])
    rights = _rights(chain)
    made = x509.CertificateBuilder(
        issuer_name=chain[0].subject,
        subject_name=x509.Name([*chain[0].subject.rdns, own_name]),
        public_key=public,
        serial_number=serial,
        not_valid_before=datetime.now(UTC) - CLOCK_SKEW,
        not_valid_after=min(each.not_valid_after_utc for each in chain),
    )
    use = x509.KeyUsage(True, False, True, False, False, False, False, False, False)  # To sign, and to encipher keys.
    certificate = made.add_extension(rights, critical=True).add_extension(use, critical=True).sign(key, hashes.SHA256())
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in (certificate, *chain))


def _rights(chain: list[x509.Certificate]) -> x509.UnrecognizedExtension:
    """The policy of the chain's first proxy, and what is left of any limit on the number of further proxies."""
    infos = [_proxy_info(each) for each in chain]
    left = [limit - depth for depth, (limit, _) in enumerate(infos, 1) if limit is not None]
    if min(left, default=0) < 0:
        raise CallError(Failure(Cause.REJECTED, "the proxy's path length allows no delegation"))
    limit = _encoded(_INTEGER, min(left).to_bytes(min(left).bit_length() // 8 + 1)) if left else b""
    return x509.UnrecognizedExtension(_PROXY_INFO, _encoded(_SEQUENCE, limit + infos[0][1]))


def _proxy_info(certificate: x509.Certificate) -> tuple[int | None, bytes]:
    """Its limit on further proxies, if it has one, and its policy."""
    info = next((each.value.public_bytes() for each in certificate.extensions if each.oid == _PROXY_INFO), b"")
    content = _split(info)[0]
    if content[:1] != bytes([_INTEGER]):
        return None, content or _INHERIT_ALL
    limit, policy = _split(content)
    return int.from_bytes(limit[-8:]), policy


def _split(der: bytes) -> tuple[bytes, bytes]:
    """The content of the first value, and what follows it."""
    length = int.from_bytes(der[1:2])
    start = 2 if length < 0x80 else 2 + length - 0x80
    end = start + (length if length < 0x80 else int.from_bytes(der[2:start]))
    return der[start:end], der[end:]


def _encoded(tag: int, content: bytes) -> bytes:
    length = len(content).to_bytes((len(content).bit_length() + 7) // 8 or 1)
    return bytes([tag, *([0x80 + len(length)] if len(content) >= 0x80 else [])]) + length + content
