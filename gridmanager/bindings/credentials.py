"""Becomes a job's owner, and reads and presents its credentials as that owner."""

import hashlib
import os
import pwd
import stat
import time
from functools import cache

import htcondor2
from cryptography import x509

from gridmanager.core.credentials import Identity, Inspection, token_expiry
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.text import iso
from gridmanager.workers.messages import Inspect

LARGEST_FILE = 2**20  # Bytes.
REWRITE_TAKES = 1.0  # Seconds for which a file that was good may be empty or half written.
_METHODS = "SEC_CLIENT_AUTHENTICATION_METHODS"

_presented: Identity | None = None


def become(owner: str) -> None:
    """Gives up root for good. A service that isn't root stays who it is."""
    if os.geteuid() != 0:
        return
    try:
        account = pwd.getpwnam(owner)
    except KeyError:
        raise CallError(Failure(Cause.DENIED, clipped(f"there is no account {owner!r} on this host"))) from None
    if account.pw_uid == 0:
        raise CallError(Failure(Cause.DENIED, "jobs that belong to root are never served"))
    os.initgroups(owner, account.pw_gid)
    os.setresgid(account.pw_gid, account.pw_gid, account.pw_gid)
    os.setresuid(account.pw_uid, account.pw_uid, account.pw_uid)
    os.chdir("/")
    os.environ.update(HOME=account.pw_dir, USER=owner, LOGNAME=owner)


def _read(path: str) -> bytes:
    """Raises ValueError with the end of a sentence about the file."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("is not a regular file")
            contents = file.read(LARGEST_FILE + 1).strip()
    except OSError as error:
        raise ValueError(f"is not readable by its job's owner: {error.strerror}") from None
    if not contents or len(contents) > LARGEST_FILE:
        raise ValueError("is too large" if contents else "is empty")
    return contents


def _token_in(contents: bytes) -> bytes:
    """HTCondor takes the first line that isn't blank or a comment."""
    return next((line.strip() for line in contents.splitlines() if line.strip()[:1] not in b"#"), b"")


def _proxy_expiry(pem: bytes) -> float:
    try:
        if b"PRIVATE KEY-----" in pem:
            return min(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(pem)).timestamp()
    except (ValueError, x509.InvalidVersion):
        pass
    raise ValueError("does not hold a proxy")


def inspect(identity: Identity) -> Inspection:
    digest = hashlib.sha256()
    expiries: dict[str, float | None] = {}
    problem = None
    for kind, path in (("token", identity.token), ("proxy", identity.proxy)):
        if path is None:
            continue
        try:
            contents = _read(path)
            digest.update(contents)
            expiry = expiries[kind] = token_expiry(_token_in(contents)) if kind == "token" else _proxy_expiry(contents)
            if expiry is not None and expiry <= time.time():
                raise ValueError(f"expired at {iso(expiry)}")
        except ValueError as error:
            problem = problem or clipped(f"the {kind} file {path} {error}")
    return Inspection(problem, digest.hexdigest()[:16], expiries.get("token"), expiries.get("proxy"))


def inspect_all(request: Inspect) -> list[Inspection]:
    deadline = time.monotonic() + REWRITE_TAKES
    results = []
    for identity, patient in zip(request.identities, request.patient, strict=True):
        while (found := inspect(identity)).problem and patient and time.monotonic() < deadline:
            time.sleep(0.05)
        results.append(found)
    return results


def _require(identity: Identity) -> None:
    """A handshake with a file that is empty hangs at both ends, so wait out a rewrite before it begins."""
    if identity.credential and (problem := inspect_all(Inspect([identity], [True]))[0].problem):
        raise CallError(Failure(Cause.DENIED, problem, local=True))


@cache
def _configured() -> tuple[str, str]:
    methods = htcondor2.param.get(_METHODS) or htcondor2.param.get("SEC_DEFAULT_AUTHENTICATION_METHODS") or ""
    return str(methods), str(htcondor2.param.get("SCITOKENS_FILE") or "")


def present(identity: Identity | None) -> None:
    """Sets the credentials for the calls that follow. None is for the local schedd, which is shown no job's."""
    global _presented
    if identity:
        _require(identity)
    if identity == _presented:
        return
    _presented = identity
    methods, configured_token = _configured()
    token, proxy = (identity.token, identity.proxy) if identity else (None, None)
    htcondor2.param["SCITOKENS_FILE"] = token or configured_token
    if methods:  # HTCondor's built-in list has both already.
        needed = [method for method, path in (("SCITOKENS", token), ("SSL", proxy)) if path]
        htcondor2.param[_METHODS] = ",".join([methods, *(each for each in needed if each not in methods.upper())])
    htcondor2.param["AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR"] = "true" if proxy else "false"
    os.environ.pop("X509_USER_PROXY", None)
    if proxy:
        os.environ["X509_USER_PROXY"] = proxy
