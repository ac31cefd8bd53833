"""The certificate authorities that we trust for HTTPS: the grid's, the system's, and those set for the stock GAHP."""

import contextlib
import os
import ssl

from gridmanager.bindings.configuration import configured

GRID_AUTHORITIES = "/etc/grid-security/certificates"


def authorities() -> str:
    return os.environ.get("X509_CERT_DIR") or GRID_AUTHORITIES


def _trust_the_system(context: ssl.SSLContext) -> None:
    """OpenSSL reads from a folder only what it needs. A bundle is read whole, which is slow, so that comes second."""
    system = ssl.get_default_verify_paths()
    with contextlib.suppress(OSError):
        if system.capath and any(name.endswith(".0") for name in os.listdir(system.capath)):
            context.load_verify_locations(capath=system.capath)
            if system.openssl_cafile_env not in os.environ:
                return
    with contextlib.suppress(OSError):
        if system.cafile:
            context.load_verify_locations(cafile=system.cafile)


def trusting() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(capath=authorities())
    _trust_the_system(context)
    if folder := configured("GAHP_SSL_CADIR"):
        context.load_verify_locations(capath=folder)
    if file := configured("GAHP_SSL_CAFILE"):
        with contextlib.suppress(OSError):  # A site that needs it is then reported as one that we can't verify.
            context.load_verify_locations(cafile=file)
    return context
