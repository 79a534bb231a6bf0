"""The JSON API. Reading is open; writing needs a token."""

from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from pydantic import TypeAdapter
from starlette.concurrency import run_in_threadpool

from runcast.base.errors import RuncastError
from runcast.results import export
from runcast.results.benchmark_record import DERIVED, Record, parse_record
from runcast.results.selection import Filter
from runcast.results.shared_devices import shared_device
from runcast.results.store import pool, queries
from runcast.web.answer_queue import Ticket
from runcast.web.dependencies import Devices, Queue, Store, Upload, Uploader, Visitor
from runcast.web.forecasts import forecast, forecast_question
from runcast.web.known_devices import device_named
from runcast.web.question_forms import FORMS
from runcast.web.questions import Command, Question, ask, filled_in, read_question, with_measured

router = APIRouter()

_PAGE_SAMPLES = 1_000_000
_DEVICES_PER_PAGE = 5
_IDS_PER_PAGE = 10_000

Hex = Annotated[str, Query(pattern="^[0-9a-f]{0,32}$", description="`next` of the page before.")]


def _body(name: str, /, **properties: Any) -> dict[str, Any]:
    """Uploads are read by hand, to refuse early, so their schemas are stated here."""
    properties = {"format": {"const": name}, "version": {"type": "integer"}, **properties}
    schema = {"type": "object", "required": list(properties), "properties": properties}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _shown(record: Record) -> dict[str, Any]:
    return export.shareable(record) | {name: getattr(record, name) for name in DERIVED}


@router.get("/results")
def list_results(
    database: Store,
    model: str | None = None,
    device: str | None = None,
    source: str | None = None,
    mode: str | None = None,
    dtype: str | None = None,
    batch: int | None = None,
    status: str | None = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 100,
    cursor: Annotated[int | None, Query(ge=0, lt=2**63, description="`next` of the page before.")] = None,
) -> dict[str, Any]:
    """A page of records, the most recently added first. `next` is null on the last page."""
    wanted = Filter(model=model, device=device, source=source, mode=mode, dtype=dtype, batch=batch, status=status)
    entries = queries.page(database, wanted, limit=limit + 1, before=cursor)
    results, samples = [], 0
    for entry in entries[:limit]:
        results.append(_shown(entry.record))
        if (samples := samples + len(entry.record.samples_seconds)) > _PAGE_SAMPLES:
            break
    following = entries[len(results) - 1].position if len(entries) > len(results) else None
    return export.envelope(()) | {"results": results, "next": following}


@router.get("/results/{id}")
def get_result(database: Store, id: str) -> dict[str, Any]:
    """One record, by its id or the start of it."""
    return _shown(queries.find(database, id).record)


@router.post(
    "/results",
    openapi_extra=_body(export.FORMAT, results={"type": "array", "items": TypeAdapter(Record).json_schema()}),
)
def add_results(database: Store, uploader: Uploader, upload: Upload) -> pool.Receipt:
    """Add the records of an export. If one is faulty, none is added."""
    records = []
    for number, values in enumerate(export.unwrap(upload, "the upload"), 1):
        try:
            records.append(parse_record(values))
        except RuncastError as error:
            raise RuncastError(f"result {number}: {error}") from None
    return pool.accept_records(database, records, uploader)


@router.get("/devices")
def list_devices(database: Store, cursor: Hex = "") -> dict[str, Any]:
    """A page of the shared devices, each with its id and its file."""
    devices = pool.shared_devices(database, after=cursor, limit=_DEVICES_PER_PAGE)
    following = max(devices) if len(devices) == _DEVICES_PER_PAGE else None
    return {"devices": [{"id": id, "device": device} for id, device in devices.items()], "next": following}


@router.post("/devices", openapi_extra=_body("runcast-device", name={"type": "string"}))
def add_device(database: Store, uploader: Uploader, upload: Upload) -> dict[str, str]:
    """Share a device file. It replaces your earlier device of that name."""
    return {"id": pool.accept_device(database, shared_device(upload, "the upload").name, upload, uploader)}


@router.delete("/uploads/{id}")
def retract(
    database: Store, uploader: Uploader, id: Annotated[str, Path(pattern="^[0-9a-f]{8,32}$")]
) -> dict[str, str]:
    """Retract a record or a device that you uploaded."""
    return {"id": pool.retract(database, id, uploader)}


@router.get("/retractions")
def list_retractions(database: Store, cursor: Hex = "") -> dict[str, Any]:
    """A page of the ids that were retracted."""
    ids = pool.retracted_ids(database, after=cursor, limit=_IDS_PER_PAGE)
    return {"ids": ids, "next": ids[-1] if len(ids) == _IDS_PER_PAGE else None}


@router.get("/predict")
async def predict(
    devices: Devices,
    queue: Queue,
    visitor: Visitor,
    model: str,
    on: str,
    engine: str = "eager",
    mode: str | None = None,
    batch: int | None = None,
    seq: int | None = None,
    new_tokens: int | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """Predict a preset on one device."""
    options = {"mode": mode, "batch": batch, "seq": seq, "new_tokens": new_tokens, "dtype": dtype}
    question = forecast_question(model, options, device_named(on, devices), engine)
    ticket = queue.ask(question, partial(forecast, question), visitor)
    return asdict(await queue.collect_when_ready(ticket))


@router.get("/answers/{command}")
async def answer(
    request: Request, database: Store, devices: Devices, queue: Queue, visitor: Visitor, command: Command
) -> Any:
    """What predict, plan or simulate prints with --json; local is a plan for llama.cpp or MLX.

    The query is that of the page's address."""

    def enqueue() -> tuple[Question, Ticket]:
        blank = FORMS[f"/{command}"]
        question = read_question(blank, *filled_in(request, blank, devices), devices)
        return question, ask(queue, question, visitor)

    question, ticket = await run_in_threadpool(enqueue)
    report = await run_in_threadpool(with_measured, await queue.collect_when_ready(ticket), question, database)
    return report.document()
