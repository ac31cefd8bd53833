"""Makes a sandbox's pools trust its tokens and proxies, and some of them demand one."""

from collections.abc import Iterable
from pathlib import Path

from gridmanager_sandbox.certificates import YEAR, Authority, distinguished_name
from gridmanager_sandbox.host import current_user, daemon_user, make_folder, owners, write_public, write_secret
from gridmanager_sandbox.schedd import Login
from gridmanager_sandbox.tokens import AUDIENCE, ISSUER, Issuer


class Security:
    """A subject that is the name of one of the sandbox's accounts maps to it. Any other is refused."""

    def __init__(self, folder: Path) -> None:
        self.issuer = Issuer()
        self.authority = Authority()
        self._folder = make_folder(folder)
        self._accounts: list[str] = []
        self.ca_file = folder / "ca.pem"
        write_public(self.ca_file, self.authority.certificate.decode())
        self.ca_dir = make_folder(folder / "certificates")
        write_public(self.ca_dir / self.authority.file_name, self.authority.certificate.decode())
        self.host_file = write_secret(folder / "host.pem", self.authority.host(), daemon_user())
        self.admit([current_user(), *owners()])
        self.issuer.fill_cache(folder / "cache")

    def admit(self, accounts: Iterable[str]) -> None:
        """Sites that start from now on map these accounts' tokens and proxies too."""
        self._accounts = sorted({*self._accounts, *accounts})
        write_public(self._folder / "map", "".join(map(_map_lines, self._accounts)))

    def client_settings(self) -> dict[str, object]:
        return {
            "AUTH_SSL_CLIENT_CAFILE": self.ca_file,
            # For the stock gridmanager alone, so that a client of ours that forgets it fails.
            "C_GAHP_WORKER_THREAD.AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR": "true",
        }

    def site_settings(self, tokens: bool, proxies: bool) -> dict[str, object]:
        methods = ",".join(["SCITOKENS"] * tokens + ["SSL"] * proxies)
        return {
            **{f"SCHEDD.SEC_{level}_AUTHENTICATION": "REQUIRED" for level in ("READ", "WRITE")},
            **{f"SCHEDD.SEC_{level}_AUTHENTICATION_METHODS": methods for level in ("READ", "WRITE")},
            "SCHEDD.AUTH_SSL_REQUIRE_CLIENT_CERTIFICATE": "true",
            **self.server_settings(),
        }

    def server_settings(self) -> dict[str, object]:
        """What a daemon needs to offer TLS, and to know whose a token or a proxy is."""
        return {
            "AUTH_SSL_SERVER_CERTFILE": self._folder / "host.pem",
            "AUTH_SSL_SERVER_KEYFILE": self._folder / "host.pem",
            "AUTH_SSL_SERVER_CAFILE": self.ca_file,
            "AUTH_SSL_ALLOW_CLIENT_PROXY": "true",
            "AUTH_SSL_REQUIRE_CLIENT_MAPPING": "true",
            "CERTIFICATE_MAPFILE": self._folder / "map",
            "CERTIFICATE_MAPFILE_ASSUME_HASH_KEYS": "true",
            "SEC_SCITOKENS_CACHE": self._folder / "cache",
            "SCITOKENS_SERVER_AUDIENCE": AUDIENCE,
        }

    def login(self, tokens: bool) -> Login:
        """How the sandbox's own tools get into a site that demands tokens, or else proxies."""
        kind, make = ("token", self.issuer.token) if tokens else ("proxy", self.authority.proxy)
        for account in self._accounts:
            if not (path := self._folder / f"{account}.{kind}").exists():
                write_secret(path, make(account, YEAR / 2), account)
        if tokens:
            return lambda account: {"_CONDOR_SCITOKENS_FILE": f"{self._folder}/{account}.token"}
        return lambda account: {
            "X509_USER_PROXY": f"{self._folder}/{account}.proxy",
            "_CONDOR_AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR": "true",
        }


def _map_lines(account: str) -> str:
    return f'SCITOKENS "{ISSUER},{account}" {account}\nSSL "{distinguished_name(account)}" {account}\n'
