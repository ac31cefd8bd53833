"""A token issuer's metadata and keys over HTTPS on loopback, for a site that has no cache to find them in."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from gridmanager_sandbox.host import LOOPBACK
from gridmanager_sandbox.tokens import Issuer


class IssuerServer:
    """Its `issuer` signs with RSA, since ARC 6 reads no other key. `host_file` has a certificate and its key."""

    def __init__(self, host_file: Path) -> None:
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self) -> None:
                metadata = {"issuer": issuer.url, "jwks_uri": f"{issuer.url}/keys"}
                content = json.dumps(issuer.key_set() if self.path.endswith("/keys") else metadata).encode()
                self.send_response(200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            def log_message(self, format: str, *args: object) -> None:
                pass

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(host_file)
        self._server = ThreadingHTTPServer((LOOPBACK, 0), Handler)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)
        self.issuer = issuer = Issuer(f"https://localhost:{self._server.server_port}/sandbox", with_rsa=True)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
