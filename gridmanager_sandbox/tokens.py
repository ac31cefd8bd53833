"""A SciTokens issuer that works offline: sites find its key already in their cache."""

import contextlib
import json
import sqlite3
import time
import uuid
from pathlib import Path

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gridmanager_sandbox.host import daemon_user, make_folder, write_public, write_secret

ISSUER = "https://localhost/sandbox"
AUDIENCE = "sandbox"
KEY_ID = "sandbox"
YEAR = 365 * 86400


class Issuer:
    def __init__(self, url: str = ISSUER, with_rsa: bool = False) -> None:
        self.url, self._algorithm = url, "RS256" if with_rsa else "ES256"
        self._key = rsa.generate_private_key(65537, 2048) if with_rsa else ec.generate_private_key(ec.SECP256R1())

    def token(self, subject: str, lifetime: float) -> bytes:
        now = int(time.time())
        expires = int(time.time() + lifetime)
        issued = min(now, expires) - 60
        claims = {
            "ver": "scitoken:2.0",
            "iss": self.url,
            "aud": AUDIENCE,
            "sub": subject,
            "scope": "condor:/READ condor:/WRITE",
            "jti": str(uuid.uuid4()),
            "iat": issued,
            "nbf": issued,
            "exp": expires,
        }
        return jwt.encode(claims, self._key, self._algorithm, headers={"kid": KEY_ID}).encode() + b"\n"

    def fill_cache(self, cache: Path) -> None:
        """Makes a folder fit to be SEC_SCITOKENS_CACHE."""
        never = int(time.time()) + YEAR
        entry = json.dumps({"jwks": self.key_set(), "next_update": never, "expires": never})
        make_folder(cache, daemon_user())
        path = write_secret(
            make_folder(cache / "scitokens", daemon_user()) / "scitokens_cpp.sqllite", b"", daemon_user()
        )
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE keycache (issuer text UNIQUE PRIMARY KEY NOT NULL, keys text NOT NULL)")
            database.execute("INSERT INTO keycache VALUES (?, ?)", (self.url, entry))

    def introduce(self, folder: Path) -> None:
        """Makes a folder fit to be in A-REX's `tokenissuers`."""
        make_folder(folder)
        write_public(folder / "issuer", self.url)
        write_public(folder / "metadata", json.dumps({"issuer": self.url}))
        write_public(folder / "keys", json.dumps(self.key_set()))

    def key_set(self) -> dict[str, object]:
        key = jwt.get_algorithm_by_name(self._algorithm).to_jwk(self._key.public_key(), as_dict=True)
        return {"keys": [{**key, "kid": KEY_ID, "alg": self._algorithm, "use": "sig"}]}
