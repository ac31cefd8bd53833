"""A certificate authority for a sandbox's hosts and users, and their RFC 3820 proxies."""

import hashlib
from datetime import UTC, datetime, timedelta
from functools import cached_property

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import NameOID

Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
ORGANIZATION = "Sandbox"
YEAR = 365 * 86400

PROXY_INFO = x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14")
INHERIT_ALL = bytes.fromhex("300a06082b06010505071501")  # A proxy's policy, in DER.
END_ENTITY = x509.BasicConstraints(ca=False, path_length=None)


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name("Authority")
        self.certificate = self._issue(self._name, self._key, x509.BasicConstraints(ca=True, path_length=None))

    @property
    def file_name(self) -> str:
        """What OpenSSL looks for in a folder of authorities: a hash of the name in lower case, less its DER header."""
        lowered = x509.Name([x509.NameAttribute(part.oid, str(part.value).lower()) for part in self._name])
        return f"{hashlib.sha1(lowered.public_bytes()[2:]).digest()[3::-1].hex()}.0"

    def host(self, name: str = "localhost", lifetime: float = YEAR) -> bytes:
        """A host's certificate, followed by its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.DNSName(name)])
        return _sign(_name(name), key, self._name, self._key, lifetime, END_ENTITY, names) + _private(key)

    def proxy(self, subject: str, lifetime: float, path_length: int | None = None) -> bytes:
        """The usual proxy file: the proxy, its key, and the user's certificate. A `path_length` is below 128."""
        rights = (b"" if path_length is None else bytes([2, 1, path_length])) + INHERIT_ALL
        info = x509.UnrecognizedExtension(PROXY_INFO, bytes([0x30, len(rights)]) + rights)
        user, user_key = _name(subject), ec.generate_private_key(ec.SECP256R1())
        serial = x509.NameAttribute(NameOID.COMMON_NAME, str(x509.random_serial_number() % 10**9))
        proxy = _sign(x509.Name([*user, serial]), self._proxy_key, user, user_key, lifetime, info)
        return proxy + _private(self._proxy_key) + self._issue(user, user_key, END_ENTITY)

    @cached_property
    def _proxy_key(self) -> Key:
        """RSA, as real proxies are. That is slow to make, so they all share one."""
        return rsa.generate_private_key(65537, 2048)

    def _issue(self, subject: x509.Name, key: Key, *extensions: x509.ExtensionType) -> bytes:
        return _sign(subject, key, self._name, self._key, YEAR, *extensions)


def distinguished_name(subject: str) -> str:
    return f"/O={ORGANIZATION}/CN={subject}"


def _name(common: str) -> x509.Name:
    return x509.Name(
        [x509.NameAttribute(NameOID.ORGANIZATION_NAME, ORGANIZATION), x509.NameAttribute(NameOID.COMMON_NAME, common)]
    )


def _sign(
    subject: x509.Name, key: Key, issuer: x509.Name, issuer_key: Key, lifetime: float, *extensions: x509.ExtensionType
) -> bytes:
    now = datetime.now(UTC)
    expires = now + timedelta(seconds=lifetime)
    starts = min(now, expires) - timedelta(minutes=5)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), starts, expires)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=not isinstance(extension, x509.SubjectAlternativeName))
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _private(key: Key) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
