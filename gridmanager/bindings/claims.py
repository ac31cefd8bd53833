"""What a credential says of itself. None of that is secret, and none of it is verified."""

import base64
import json
from typing import NamedTuple

from cryptography import x509

from gridmanager.bindings import credentials
from gridmanager.bindings.requests import Inspect
from gridmanager.core.credentials import Identity
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.failures import clipped
from gridmanager.core.text import iso


class Claims(NamedTuple):
    issuer: str
    subject: str
    audiences: tuple[str, ...] = ()
    scope: str = ""


def of_token(path: str) -> Claims:
    """Raises ValueError, with none of the contents, if the file holds no token."""
    try:
        payload = credentials.token_in(credentials.read_file(path)).split(b".")[1]
        said = json.loads(base64.urlsafe_b64decode(payload + b"=="))
        audience = said.get("aud") or []
    except (ValueError, IndexError, AttributeError, RecursionError):
        raise ValueError("does not hold a token") from None
    audiences = tuple(map(str, audience if isinstance(audience, list) else [audience]))
    return Claims(str(said.get("iss")), str(said.get("sub")), audiences, str(said.get("scope") or ""))


def of_proxy(path: str) -> Claims:
    own = credentials.own_certificate(credentials.read_file(path))
    return Claims(own.issuer.rfc4514_string(), own.subject.rfc4514_string())


def describe(identity: Identity) -> Stage:
    if identity.credential is None:
        return Stage("credential", None, "no token or proxy is named, so HTCondor's configured methods are used")
    (inspection,) = credentials.inspect_all(Inspect([identity], [True]))
    parts = list(filter(None, [inspection.problem, inspection.warning]))
    for kind, path, read, expiry in (
        ("token", identity.token, of_token, inspection.token_expiry),
        ("proxy", identity.proxy, of_proxy, inspection.proxy_expiry),
    ):
        try:
            claims = read(path) if path else None
        except (ValueError, x509.InvalidVersion):
            continue  # The inspection has said so.
        if claims:
            audience = f", audience {', '.join(claims.audiences) or 'none'}" if kind == "token" else ""
            scope = f", scope {claims.scope}" if claims.scope else ""
            expires = f"expiry {iso(expiry)}" if expiry else "no expiry"
            parts.append(clipped(f"{kind} {path}: issuer {claims.issuer}, subject {claims.subject}{audience}{scope}"))
            parts[-1] += f", {expires}"
    return Stage("credential", inspection.problem is None, "; ".join(parts))
