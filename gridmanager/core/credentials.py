"""Whose identity a call is made under, and whether its credential can be used."""

import base64
import json

import msgspec

from gridmanager.core.text import iso

NO_CREDENTIAL = "the job names no token or proxy, and this site needs one"


class Identity(msgspec.Struct, frozen=True):
    """A job's owner with the paths of its credentials. With neither, HTCondor's configured methods are used."""

    owner: str
    token: str | None = None
    proxy: str | None = None

    @property
    def credential(self) -> str | None:
        return self.token or self.proxy


class Inspection(msgspec.Struct, frozen=True):
    """What the owner found in the files. `fingerprint` changes when they rotate, and reveals nothing of them.

    It is empty if they could not be looked at. `problem` says why neither can be used. If only one can't, `warning`
    says why, and that one has no expiry here. `user` is whom the token names, or the proxy if there is no token.
    """

    problem: str | None = None
    fingerprint: str = ""
    token_expiry: float | None = None
    proxy_expiry: float | None = None
    warning: str | None = None
    user: str | None = None
    proxy_holder: str | None = None  # The same for all proxies of one person in one role.

    @property
    def expiry(self) -> float | None:
        return min((moment for moment in (self.token_expiry, self.proxy_expiry) if moment is not None), default=None)

    def for_one_user(self) -> "Inspection":
        """For a site to which the proxy is someone other than the token, and so can't stand in for it."""
        if self.user or self.problem:
            return self
        return msgspec.structs.replace(self, problem=self.warning or NO_CREDENTIAL, warning=None)


def another_user(submitted_as: str | None, user: str | None) -> str | None:
    """Why a job can't be asked about with its credential as that is now."""
    if submitted_as in (None, user):
        return None
    return f"it was submitted as {submitted_as}, and the site won't show it to {user}, whom its credential now names"


def token_user(token: bytes) -> str:
    """Of one that `token_expiry` has taken."""
    claims = json.loads(base64.urlsafe_b64decode(token.split(b".")[1] + b"=="))
    return f"{claims.get('iss')}/{claims.get('sub')}"


def token_expiry(token: bytes) -> float | None:
    """The `exp` claim of a JSON web token. Raises ValueError, with none of the contents, if it isn't one."""
    try:
        _, payload, _ = token.split(b".")
        expiry = json.loads(base64.urlsafe_b64decode(payload + b"==")).get("exp")
        if expiry is not None:
            iso(expiry)
    except (ValueError, TypeError, AttributeError, OverflowError, OSError, RecursionError):
        raise ValueError("does not hold a token") from None
    return None if expiry is None else float(expiry)
