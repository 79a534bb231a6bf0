"""A script's one way out: a server that passes on reads of the Hugging Face hub, and nothing else."""

import os
import re
import socket
from functools import cached_property
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    import httpx

# The hub's client lists files with this POST, which changes nothing.
_LISTING = re.compile(r"/api/(models|datasets|spaces|buckets)(/[\w-][\w.-]*){1,2}/paths-info(/[\w%-][\w.%-]*)?")
_PASSED_ON = ("accept", "accept-encoding", "authorization", "content-type", "if-none-match", "range", "user-agent")
_HOP_BY_HOP = ("connection", "keep-alive", "transfer-encoding")
_CONNECT_SECONDS = 10


class HubGateway(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket) -> None:
        """Serves in the background, until the process ends."""
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.hub_url = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self.refused: list[str] = []
        Thread(target=self.serve_forever, daemon=True).start()

    @cached_property
    def client(self) -> "httpx.Client":
        import httpx  # most scripts never ask

        # httpx keeps the token from any other host that a redirect leads to.
        return httpx.Client(follow_redirects=True, timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS))

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The connection is just dropped. The hub's client takes that for being offline, and uses its cache."""


class _Handler(BaseHTTPRequestHandler):
    server: HubGateway

    def do_GET(self) -> None:
        if not self.path.startswith("/"):
            self._refuse()
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {"accept-encoding": "identity"}
        headers |= {name: self.headers[name] for name in _PASSED_ON if name in self.headers}
        url = self.server.hub_url + self.path
        with self.server.client.stream(self.command, url, headers=headers, content=body or None) as response:
            self.send_response_only(response.status_code)
            for name, value in self._headers_of(response).items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in response.iter_raw():
                self.wfile.write(chunk)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        if _LISTING.fullmatch(self.path):
            self.do_GET()
        else:
            self._refuse()

    def _headers_of(self, response: "httpx.Response") -> dict[str, str]:
        """The hub gives a file's revision and hash along with its redirect to where the file lies."""
        headers = {name: value for name, value in response.headers.items() if name not in _HOP_BY_HOP}
        for redirect in response.history:
            headers |= {name: value for name, value in redirect.headers.items() if name.startswith("x-")}
        if "link" in headers:  # to the next page of a listing
            headers["link"] = headers["link"].replace(self.server.hub_url, f"http://{self.headers['Host']}")
        return headers

    def _refuse(self) -> None:
        self.server.refused.append(f"{urlsplit(self.server.hub_url).netloc} (to change something)")
        self.send_error(HTTPStatus.FORBIDDEN, explain="Under runcast the hub can only be read. See --allow-network.")

    do_PUT = do_PATCH = do_DELETE = _refuse

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal is the script's."""
