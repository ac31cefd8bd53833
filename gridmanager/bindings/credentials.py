"""Becomes a job's owner, and reads and presents its credentials as that owner."""

import contextlib
import ctypes
import hashlib
import os
import pwd
import re
import stat
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

from cryptography import x509

from gridmanager.bindings.configuration import assumed, configured, override
from gridmanager.bindings.requests import Inspect
from gridmanager.core.credentials import NO_CREDENTIAL, Identity, Inspection, token_expiry, token_user
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.text import iso

T = TypeVar("T")

LARGEST_FILE = 2**20  # Bytes.
REWRITE_TAKES = 1.0  # Seconds for which a file that was good may be empty or half written.
READ_WITHIN = 5.0  # Seconds. A file on a mount that hangs is given up after that.
MOST_HUNG = 32  # Files that one inspection waits for. Each keeps a thread.
_LOOK_EVERY = 0.05  # Seconds between looks at a file that is being rewritten, or is slow to read.
_LARGEST_CHAIN = 2**16  # Bytes that are searched for VOMS attributes.
_EMPTY = "is empty"
HANGS = f"can't be read within {READ_WITHIN:g} s on this host"
_METHODS = "SEC_CLIENT_AUTHENTICATION_METHODS"
_DEFAULT_METHODS = "SEC_DEFAULT_AUTHENTICATION_METHODS"
_BUILT_IN = "FS,IDTOKENS,KERBEROS,SCITOKENS,SSL"
# The variables through which HTCondor and its libraries find a credential, or a cache of them, that nobody named.
_DISCOVERED = re.compile(
    r"BEARER_TOKEN(_FILE)?|XDG_(RUNTIME_DIR|CACHE_HOME)|KRB5(CCNAME|_CLIENT_KTNAME|_KTNAME)|X509_USER_\w+"
    r"|CONDOR_(INHERIT|PRIVATE_\w+)|_CONDOR_CREDS|CREDENTIALS_DIRECTORY"
)
_PR_SET_DUMPABLE = 4
_prctl = ctypes.CDLL(None).prctl

_presented: Identity | None = None
_hung = False
_known_bad: Identity | None = None  # One of its files was bad at the last call, so no rewrite is waited for.


def become(owner: str) -> None:
    """Gives up root for good. A service that isn't root stays who it is. Neither lends its credentials."""
    if _uid(owner) != os.geteuid():
        for name in list(filter(_DISCOVERED.fullmatch, os.environ)):
            del os.environ[name]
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
    # It has the service's memory and open files. The change of user makes it as traceable as fs.suid_dumpable says, so
    # root stays its saved id, which keeps the owner out, until that is undone.
    os.setresuid(account.pw_uid, account.pw_uid, 0)
    _prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    os.setresuid(account.pw_uid, account.pw_uid, account.pw_uid)
    os.chdir("/")
    os.environ.update(HOME=account.pw_dir, USER=owner, LOGNAME=owner)


def read_file(path: str) -> bytes:
    """Raises ValueError with the end of a sentence about the file."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("is not a regular file")
            contents = file.read(LARGEST_FILE + 1).strip()
    except OSError as error:
        raise ValueError(f"is not readable by its job's owner: {error.strerror}") from None
    if not contents or len(contents) > LARGEST_FILE:
        raise ValueError("is too large" if contents else _EMPTY)
    return contents


def token_in(contents: bytes) -> bytes:
    """HTCondor takes the first line that isn't blank or a comment."""
    return next((line.strip() for line in contents.splitlines() if line.strip()[:1] not in b"#"), b"")


def _proxy_expiry(pem: bytes) -> float:
    try:
        if b"PRIVATE KEY-----" in pem:
            return min(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(pem)).timestamp()
    except (ValueError, x509.InvalidVersion):
        pass
    raise ValueError("does not hold a proxy")


def read_proxy(path: str) -> bytes:
    """Raises ValueError with a sentence about the file, which may be half rewritten."""
    found = _examine("proxy", path, served=True)
    if found.problem or found.expiry is None:
        raise ValueError(found.problem)
    return found.contents


def expiry_of_proxy(path: str) -> float:
    """Like `read_proxy`, but one that has expired will do."""
    found = _examine("proxy", path, served=True)
    if found.expiry is None:
        raise ValueError(found.problem)
    return found.expiry


def own_certificate(pem: bytes) -> x509.Certificate:
    """The one that the proxies were made from, which is the one that a site maps."""
    chain = x509.load_pem_x509_certificates(pem)
    return next((each for each in chain if each.subject.rdns[:-1] != each.issuer.rdns), chain[-1])


def is_served(identity: Identity) -> bool:
    """A service that isn't root has its own account's rights, and lends them to nobody else's job."""
    return _uid(identity.owner) == os.geteuid()


@cache
def _uid(account: str) -> int | None:
    try:
        return pwd.getpwnam(account).pw_uid
    except KeyError:
        return None


class _File(NamedTuple):
    path: str
    contents: bytes = b""
    expiry: float | None = None
    problem: str | None = None
    just_changed: bool = False
    hangs: bool = False


def _examine(kind: str, path: str, served: bool) -> _File:
    contents, expiry = b"", None
    try:
        if not served:
            raise ValueError("belongs to another account's job, and this service doesn't run as root")
        contents = read_file(path)
        expiry = token_expiry(token_in(contents)) if kind == "token" else _proxy_expiry(contents)
        if expiry is not None and expiry <= time.time():
            raise ValueError(f"expired at {iso(expiry)}")
    except ValueError as error:
        return _File(path, contents, expiry, clipped(f"the {kind} file {path} {error}"), _just_changed(path, error))
    return _File(path, contents, expiry)


def _just_changed(path: str, problem: ValueError) -> bool:
    if str(problem) == _EMPTY:  # A truncation shows in a file's size before it does in its times.
        return True
    for each in (path, os.path.dirname(path)):
        with contextlib.suppress(OSError, ValueError):
            return time.time() - os.stat(each).st_ctime < REWRITE_TAKES
    return False


class _Reading(threading.Thread):
    """Nothing can interrupt a read on a mount that hangs, so it has a thread that can be left behind."""

    def __init__(self, kind: str, path: str, served: bool) -> None:
        super().__init__(daemon=True)
        self._arguments, self._deadline = (kind, path, served), time.monotonic() + READ_WITHIN
        self._file = _File(path, problem=clipped(f"the {kind} file {path} {HANGS}"), hangs=True)
        self.start()
        self.join(_LOOK_EVERY)

    def run(self) -> None:
        self._file = _examine(*self._arguments)

    def result(self) -> _File:
        global _hung
        self.join(max(self._deadline - time.monotonic(), 0))
        _hung = _hung or self.is_alive()
        return self._file


def within_deadline(read: Callable[[], T]) -> T | None:
    """The same for any other read of an owner's file. None if it hangs."""
    global _hung
    results: list[T] = []
    thread = threading.Thread(target=lambda: results.append(read()), daemon=True)
    thread.start()
    thread.join(READ_WITHIN)
    _hung = _hung or thread.is_alive()
    return results[0] if results else None


def has_hung() -> bool:
    """Whether a thread has been left behind."""
    return _hung


def _read(identity: Identity) -> dict[str, _Reading]:
    named = {kind: path for kind, path in (("token", identity.token), ("proxy", identity.proxy)) if path}
    return {kind: _Reading(kind, path, is_served(identity)) for kind, path in named.items()}


def _results(readings: dict[str, _Reading]) -> dict[str, _File]:
    return {kind: each.result() for kind, each in readings.items()}


def _files(identity: Identity, deadline: float) -> dict[str, _File]:
    """Waits out a rewrite: a handshake with an empty file hangs, and the other file may map to another account."""
    while True:
        files = _results(_read(identity))
        if hung := next((each for each in files.values() if each.hangs), None):
            raise CallError(Failure(Cause.TIMED_OUT, hung.problem or "", local=True))
        if time.monotonic() >= deadline or not any(each.just_changed for each in files.values()):
            return files
        time.sleep(_LOOK_EVERY)


def _inspection(files: dict[str, _File]) -> Inspection:
    if hung := next((each for each in files.values() if each.hangs), None):
        return Inspection(hung.problem)
    problems = clipped(", and ".join(each.problem for each in files.values() if each.problem)) or None
    usable = {kind: each for kind, each in files.items() if not each.problem}
    shown = usable or files
    fingerprint = hashlib.sha256(b"".join(each.contents for each in shown.values())).hexdigest()[:16]
    token, proxy = (shown[kind].expiry if kind in shown else None for kind in ("token", "proxy"))
    warning = problems if usable else None
    holder = _holder(usable["proxy"].contents) if "proxy" in usable else None
    return Inspection(None if usable else problems, fingerprint, token, proxy, warning, _user(files), holder)


def _holder(pem: bytes) -> str:
    """A digest of a proxy's identity and its VOMS attributes."""
    chain = b"".join(each.tbs_certificate_bytes for each in x509.load_pem_x509_certificates(pem))
    roles = dict.fromkeys(re.findall(rb"/[\w./-]{1,200}/Role=[\w.-]+", chain[:_LARGEST_CHAIN]))
    return hashlib.sha256(b" ".join([own_certificate(pem).subject.public_bytes(), *roles])).hexdigest()[:16]


def _user(files: dict[str, _File]) -> str | None:
    if (first := next(iter(files.values()), None)) is None or first.problem:
        return None
    if "token" in files:
        return clipped(token_user(token_in(first.contents)))
    return clipped(own_certificate(first.contents).subject.rfc4514_string())


@dataclass(frozen=True, repr=False)
class Credential:
    """For a driver that presents it by itself."""

    user: str
    token: str | None = None
    proxy: bytes | None = None


def load(identity: Identity) -> Credential:
    """A proxy that is no good is left out. A token that is no good is a failure."""
    files = _files(identity, time.monotonic() + REWRITE_TAKES)
    inspection = _inspection(files).for_one_user()
    if inspection.user is None:
        raise CallError(Failure(Cause.DENIED, inspection.problem or NO_CREDENTIAL, local=True))
    token, proxy = token_in(files["token"].contents) if identity.token else b"", files.get("proxy")
    if not re.fullmatch(rb"[!-~]*", token):
        raise CallError(Failure(Cause.DENIED, clipped(f"the token file {identity.token} does not hold a token")))
    return Credential(inspection.user, token.decode() or None, proxy.contents if proxy and not proxy.problem else None)


def inspect_all(request: Inspect) -> list[Inspection]:
    """A verdict here stands until the next look, so the patient ones get their time whatever the files' times say."""
    found = _inspect(request.identities)
    pairs = zip(found, request.patient, strict=False)
    waiting = [identity for identity, patient in pairs if patient and is_served(identity)]
    deadline = time.monotonic() + REWRITE_TAKES
    while time.monotonic() < deadline:
        waiting = [each for each in waiting if found[each].fingerprint and (found[each].problem or found[each].warning)]
        if not waiting:
            break
        time.sleep(_LOOK_EVERY)
        found |= _inspect(waiting)
    return list(found.values())


def _inspect(identities: list[Identity]) -> dict[Identity, Inspection]:
    """Files that hang are waited for together. After too many of those, the remaining identities are left out."""
    readings: dict[Identity, dict[str, _Reading]] = {}
    for identity in identities:
        readings[identity] = _read(identity)
        if threading.active_count() > MOST_HUNG:
            break
    return {identity: _inspection(_results(each)) for identity, each in readings.items()}


@cache
def _configured() -> tuple[str, str]:
    methods = configured(_METHODS) or configured(_DEFAULT_METHODS) or ""
    return str(methods), str(configured("SCITOKENS_FILE") or "")


def present(identity: Identity | None, reading: bool = False) -> Identity | None:
    """Sets the credentials for the calls that follow, and returns those that it found usable.

    None is for the local schedd, which is shown no job's. Only for `reading` will it do without all that a job names.
    """
    global _presented, _known_bad
    if identity:
        if not reading and not is_served(identity):
            reason = f"this service doesn't run as root, so it can't act for {identity.owner}"
            raise CallError(Failure(Cause.DENIED, clipped(reason), local=True))
        files = _files(identity, 0 if identity == _known_bad else time.monotonic() + REWRITE_TAKES)
        usable = {kind: each.path for kind, each in files.items() if not each.problem}
        _known_bad = identity if len(usable) < len(files) else None
        if files and not usable and not reading:
            raise CallError(Failure(Cause.DENIED, _inspection(files).problem or "", local=True))
        identity = Identity(identity.owner, **usable)
    if identity != _presented:
        _presented = identity
        _configure(identity)
    return identity


def _configure(identity: Identity | None) -> None:
    methods, configured_token = _configured()
    token, proxy = (identity.token, identity.proxy) if identity else (None, None)
    os.environ["GRIDMANAGER_TOKEN_FILE"] = token or ""  # The bindings take no path that isn't UTF-8.
    override("SCITOKENS_FILE", "$ENV(GRIDMANAGER_TOKEN_FILE)" if token else configured_token)
    if identity and not is_served(identity):  # Its own token would go to whatever host that job names.
        methods = ",".join(each for each in re.findall(r"\w+", methods or _BUILT_IN) if "SCITOKEN" not in each.upper())
        methods = methods or "FS"
    # HTCondor's built-in list has both already, and a list that was made for grid jobs is a rule.
    is_rule = not assumed.isdisjoint([_METHODS, _DEFAULT_METHODS])
    needed = [method for method, path in (("SCITOKENS", token), ("SSL", proxy)) if path and methods and not is_rule]
    override(_METHODS, ",".join(filter(None, [methods, *(each for each in needed if each not in methods.upper())])))
    override("AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR", "true" if proxy else "false")
    os.environ.pop("X509_USER_PROXY", None)
    if proxy:
        os.environ["X509_USER_PROXY"] = proxy
