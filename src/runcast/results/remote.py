"""Talking to a `runcast serve`. Nothing else in runcast sends a result anywhere."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from ipaddress import ip_address
from typing import Any

import httpx

from runcast.base.errors import RuncastError, describe
from runcast.base.files.documents import parse_json
from runcast.base.units import format_bytes
from runcast.results import export
from runcast.results.benchmark_record import Record
from runcast.results.selection import Filter

API = "/api/v1"
MAX_UPLOAD_BYTES = 16 * 2**20

_CHUNK_BYTES = 2**20
_MAX_ANSWER_BYTES = 8 * MAX_UPLOAD_BYTES
_TIMEOUT_SECONDS = 150


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Pool:
    def __init__(self, url: str, token: str | None = None) -> None:
        try:
            parts = httpx.URL(url.strip())
        except (httpx.InvalidURL, ValueError):
            parts = httpx.URL()
        is_address = parts.scheme in ("http", "https") and parts.host and 0 < (parts.port or 1) < 2**16
        if not is_address or parts.userinfo or parts.query:
            raise RuncastError("the server's address must look like https://host or http://127.0.0.1:8000.")
        if token is not None and not re.fullmatch(r"[!-~]+", token.strip()):
            raise RuncastError("the token is empty or has characters that no token has. Copy it again.")
        self.url = str(parts.copy_with(fragment=None)).rstrip("/")
        self._is_local = is_loopback(parts.host)
        if token is not None and parts.scheme == "http" and not self._is_local:
            raise RuncastError(
                f"nothing was sent: {self.url} is plain HTTP, so others on the network could read the token. "
                "Use the server's https:// address, or an SSH tunnel to 127.0.0.1."
            )
        # A compressed answer could unpack to far more than its limit.
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if token is not None:
            self._headers["Authorization"] = f"Bearer {token.strip()}"

    def push(self, records: Iterable[Record]) -> Counter[str]:
        """How many were added, known, or retracted by someone else."""
        self._check_token()
        totals = Counter(added=0, known=0, retracted=0)
        for chunk in _chunks(records):
            receipt = self._call("POST", "/results", export.envelope(chunk))
            totals.update({name: self._part(receipt, name, int) for name in totals})
        return totals

    def push_device(self, document: Mapping[str, Any]) -> str:
        self._check_token()
        return str(self._part(self._call("POST", "/devices", document), "id", str))

    def retract(self, prefix: str) -> str:
        if not re.fullmatch(r"[0-9a-f]{8,32}", prefix):
            raise RuncastError(f'"{prefix}" is not an id. Give at least its first 8 digits.')
        return str(self._part(self._call("DELETE", f"/uploads/{prefix}"), "id", str))

    def results(self, wanted: Filter) -> Iterator[Any]:
        query = {name: value for name, value in asdict(wanted).items() if value is not None}
        return self._pages("/results", "results", query | {"limit": 500})

    def devices(self) -> Iterator[Any]:
        return self._pages("/devices", "devices", {})

    def retracted_ids(self) -> list[str]:
        return [found for found in self._pages("/retractions", "ids", {}) if re.fullmatch(r"[0-9a-f]{32}", str(found))]

    def _check_token(self) -> None:
        """A server that refuses a large upload hangs up in the middle of it, and its reason is lost."""
        self._call("POST", "/results", export.envelope(()))

    def _pages(self, path: str, key: str, query: dict[str, Any]) -> Iterator[Any]:
        seen = set()
        while True:
            page = self._call("GET", path, query=query)
            yield from self._part(page, key, list)
            if page.get("next") is None or str(page["next"]) in seen:
                return
            seen.add(str(page["next"]))
            query = query | {"cursor": page["next"]}

    def _part(self, answer: Any, key: str, kind: type) -> Any:
        if not isinstance(answer, dict) or not isinstance(answer.get(key), kind):
            raise RuncastError(f"{self.url} does not answer as a runcast server does. Check the address.")
        return answer[key]

    def _call(self, method: str, path: str, document: Any = None, query: dict[str, Any] | None = None) -> Any:
        body = None if document is None else json.dumps(document, separators=(",", ":")).encode()
        if body and len(body) > MAX_UPLOAD_BYTES:
            raise RuncastError(f"one result is larger than the upload limit of {format_bytes(MAX_UPLOAD_BYTES)}.")
        text = bytearray()
        try:
            # httpx follows no redirect, so the token and the results go only where the user said.
            with (
                httpx.Client(headers=self._headers, timeout=_TIMEOUT_SECONDS, trust_env=not self._is_local) as client,
                client.stream(method, self.url + API + path, content=body, params=query) as answer,
            ):
                for part in answer.iter_raw():
                    text += part
                    if len(text) > _MAX_ANSWER_BYTES:
                        raise RuncastError(f"{self.url} sent more than the limit of {format_bytes(_MAX_ANSWER_BYTES)}.")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise RuncastError(f"cannot reach {self.url} ({describe(error)}). Is `runcast serve` running?") from None
        if not answer.is_success:
            raise RuncastError(f"{self.url} refused ({answer.status_code}): {_reason(answer, text)}")
        return parse_json(bytes(text), f"the answer of {self.url}")


def _reason(refusal: httpx.Response, text: bytearray) -> str:
    if refusal.is_redirect:
        return f"it has moved to {refusal.headers.get('Location')!r}. If you trust that address, give it instead."
    try:
        detail = str(json.loads(text[:4096])["detail"])
    except (ValueError, KeyError, TypeError, RecursionError):
        detail = refusal.reason_phrase
    return "".join(filter(str.isprintable, detail))


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    size = 0
    for record in records:
        own = len(json.dumps(export.shareable(record)))
        if chunk and size + own > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
        chunk.append(record)
        size += own
    if chunk:
        yield chunk
