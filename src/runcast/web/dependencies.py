"""What the routes are given: the store, the queue, the devices, who asks, and an upload within its limits."""

from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from runcast.base.files.documents import parse_json
from runcast.base.units import format_bytes
from runcast.hardware.device import Device
from runcast.results.remote import MAX_UPLOAD_BYTES
from runcast.results.store.database import Database
from runcast.results.store.tokens import token_owner
from runcast.web.answer_queue import AnswerQueue
from runcast.web.known_devices import known_devices

_BEARER = HTTPBearer(auto_error=False, description="From `runcast results token create`.")


async def _database(request: Request) -> Any:
    return request.app.state.database


async def _queue(request: Request) -> Any:
    return request.app.state.answers


async def _visitor(request: Request) -> str:
    return request.client.host if request.client else ""


def _devices(request: Request) -> list[Device]:
    return known_devices(request.app.state.database, own_devices=request.app.state.own_devices)


Store = Annotated[Database, Depends(_database)]
Queue = Annotated[AnswerQueue, Depends(_queue)]
Visitor = Annotated[str, Depends(_visitor)]  # whose rate of questions is limited
Devices = Annotated[list[Device], Depends(_devices)]


def _uploader(database: Store, sent: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]) -> str:
    if sent is None or (owner := token_owner(database, sent.credentials)) is None:
        problem = "writing needs a token" if sent is None else "the token is wrong or revoked"
        raise HTTPException(401, f"{problem}. Ask the server's owner for one.", {"WWW-Authenticate": "Bearer"})
    return owner


Uploader = Annotated[str, Depends(_uploader)]


async def read_body(request: Request, max_bytes: int, what: str) -> bytes:
    """Nothing is read past the limit."""
    too_large = HTTPException(413, f"{what} is larger than the limit of {format_bytes(max_bytes)}.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, f"{what} was cut short.") from None
    return bytes(body)


async def _upload(request: Request, _: Uploader) -> Any:
    """Nothing is read before the token is checked."""
    return await run_in_threadpool(parse_json, await read_body(request, MAX_UPLOAD_BYTES, "the upload"), "the upload")


Upload = Annotated[Any, Depends(_upload)]
