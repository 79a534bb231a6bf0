"""The pages that answer what `runcast predict`, `plan` and `simulate` do. A page's address holds its whole question."""

import base64
import shlex
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from markupsafe import Markup

from runcast.base.errors import RuncastError
from runcast.base.files.documents import parse_json
from runcast.base.units import format_bytes
from runcast.hardware.catalogue import device_document
from runcast.hardware.device import Device
from runcast.hardware.own_prices import currencies_in, parse_price
from runcast.results.benchmark_record import Record
from runcast.results.matching import ran_on, same_workload
from runcast.results.selection import Filter, name_key
from runcast.results.store import queries
from runcast.results.store.database import Database
from runcast.trace.workload_options import Options
from runcast.views.pages.html import Section
from runcast.web.answer_queue import MAX_PER_MINUTE, MAX_SECONDS, AnswerQueue
from runcast.web.dependencies import Predicting, Store, read_body
from runcast.web.forecasts import Forecaster, check_sizes
from runcast.web.question_fields import SETTINGS, declared_for, fields_for
from runcast.web.record_tables import records_table
from runcast.web.rendering import progress_note, respond
from runcast.web.web_forms import WebForm, form_in

router = APIRouter()

MAX_CONFIG_BYTES = 128 * 2**10
MAX_DEVICES = 12

_MAX_PACKED_CHARACTERS = 40_000  # the server reads an address of up to 64 KiB
_WAIT_SECONDS = 1.5
_EXAMINED = 300
_MEASURED_ROWS = 10
_ABOUT = {
    "predict": "A model's time, memory and cost on devices you do not have.",
    "plan": "The cheapest device, batch and layout within your limits.",
    "simulate": "A language model's latency and throughput under load.",
}


def _form(request: Request, database: Database, predictor: Forecaster, sent: Mapping[str, str]) -> WebForm:
    command = request.url.path.strip("/")
    devices = sorted(device.name for device in predictor.devices(database))
    return form_in(request, fields_for(command, predictor.presets, devices), command.capitalize(), sent, "post")


@router.post("/predict")
@router.post("/plan")
@router.post("/simulate")
async def submit(request: Request) -> Response:
    """Turns the form into an address without its empty fields, and with any config packed."""
    sent = dict(parse_qsl((await read_body(request, 4 * MAX_CONFIG_BYTES, "the form")).decode(errors="replace")))
    fields = fields_for(command := request.url.path.strip("/"), (), ())
    query = dict(form_in(request, fields, command.capitalize(), sent, "post").typed)
    if "config" in query:
        query["config"] = _packed(query["config"])
    return RedirectResponse(f"{request.url.path}?{urlencode(query, safe=',/')}", 303)


def _packed(config: str) -> str:
    packed = base64.urlsafe_b64encode(zlib.compress(data := config.replace("\r\n", "\n").encode(), 9)).decode()
    if len(data) > MAX_CONFIG_BYTES or len(packed) > _MAX_PACKED_CHARACTERS:
        raise RuncastError(
            f"the config is too large for a link. The limit is {format_bytes(MAX_CONFIG_BYTES)}, or less if it "
            "compresses badly. Leave out long lists such as label2id."
        )
    return packed


def _unpacked(packed: str) -> str:
    try:
        unpacker = zlib.decompressobj()
        text = unpacker.decompress(base64.urlsafe_b64decode(packed), MAX_CONFIG_BYTES).decode()
    except (ValueError, zlib.error):
        text = ""
    if not (text and unpacker.eof):
        raise RuncastError("the config in this link is damaged or cut short. Paste it again.")
    return text


@router.get("/predict")
@router.get("/plan")
@router.get("/simulate")
def question_page(request: Request, database: Store, predictor: Predicting) -> Response:
    command, queue = request.url.path.strip("/"), request.app.state.answers
    form = _form(request, database, predictor, request.query_params)
    query = dict(form.typed)
    if "config" in query:
        form.typed["config"] = _unpacked(form.typed.pop("config"))
    if not query:
        limits = f"A question may take {MAX_SECONDS} seconds, and you may ask {MAX_PER_MINUTE} new ones a minute."
        return respond(request, form.button, subtitle=f"{_ABOUT[command]} {limits}", form=form)
    question, devices = _question(command, form.values(), database, predictor)
    job = queue.ask(question | {"query": query}, request.client.host if request.client else "")
    if not job.done.wait(_WAIT_SECONDS):
        waiting = progress_note(queue.status(job.id) or "", f"/progress/{job.id}")
        return respond(request, form.button, subtitle=_ABOUT[command], form=form, waiting=waiting, status=202)
    if job.error:
        queue.forget(job)  # its cause may pass
        raise RuncastError(job.error)
    answer = job.answer
    sections = [Section(title, Markup(body), *rest) for title, body, *rest in answer["sections"]]
    if answer.get("workload") and (records := _measured(database, answer["title"], answer["workload"], devices)):
        caption = "This workload on these devices. The prediction does not use them; their software may differ."
        sections.insert(1, Section("Measured results", records_table(records), caption))
    again = Markup('<pre tabindex="0">{}</pre>').format(_command_line(command, form.typed))
    sections.append(Section("The same on your machine", again, "This page's address also reopens the answer."))
    on = f", on {', '.join(device.name for device in devices)}" * (command != "plan")
    notes = [form.relabelled(note) for note in answer["notes"]]
    return respond(
        request,
        answer["title"],
        sections,
        subtitle=answer["subtitle"] + on,
        form=form,
        figures=answer["figures"],
        notes=notes,
    )


@router.get("/progress/{id}")
def progress(request: Request, id: str) -> dict[str, str | None]:
    queue: AnswerQueue = request.app.state.answers
    return {"status": queue.status(id)}


def _question(
    command: str, values: dict[str, Any], database: Database, predictor: Forecaster
) -> tuple[dict[str, Any], list[Device]]:
    model, config = values.pop("model", None), values.pop("config", None)
    if bool(model) == bool(config):
        raise RuncastError("name a model or paste a config" + (", but not both." if model else "."))
    names = [name for name in map(str.strip, values.pop("on", "").split(",")) if name] or ["h100-sxm"] * (
        command != "plan"
    )
    if len(names) > MAX_DEVICES:
        raise RuncastError(f"that is over this server's limit of {MAX_DEVICES} devices in one question.")
    devices = list({device.name: device for name in names if (device := predictor.device(database, name))}.values())
    if prices := values.pop("price", None):
        values["prices"] = _prices(prices)
    if settings := {keyword: values.pop(name) for name, keyword in SETTINGS.items() if name in values}:
        values["kwargs"] = settings
    check_sizes(values)
    question = {"command": command, "model": model, "config": config and parse_json(config, "the config")}
    return question | {"on": [device_document(device) for device in devices], "options": values}, devices


def _prices(text: str) -> dict[str, float]:
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    if not all(sign for _, sign, _ in pairs) or set(currencies_in(text)) - {"USD"}:
        raise RuncastError("write your prices in US dollars, like l4=0.70, h100-sxm=2.50.")
    return {name.strip(): parse_price(price) for name, _, price in pairs}


def _measured(database: Database, model: str, workload: Mapping[str, Any], devices: list[Device]) -> list[Record]:
    options = Options.from_dict(workload["options"])
    entries = queries.page(
        database, Filter(model=model, mode=options.mode, batch=options.batch, status="ok"), limit=_EXAMINED
    )
    records = (entry.record for entry in entries if name_key(entry.record.model) == name_key(model))
    same = (record for record in records if same_workload(record, options, workload["params"]))
    return [record for record in same if any(ran_on(record, device) for device in devices)][:_MEASURED_ROWS]


def _command_line(command: str, typed: Mapping[str, str]) -> str:
    declared, words = declared_for(command), ["runcast", command, typed.get("model", "config.json")]
    for name, text in {**({} if command == "plan" else {"on": "h100-sxm"}), **typed}.items():
        flag = (name in declared and declared[name].metadata["flag"]) or f"--{name.replace('_', '-')}"
        if text in ("yes", "no"):
            words += (
                [flag]
                if text == "yes"
                else [f"--no-{flag[2:]}"] * (name in declared and declared[name].default is None)
            )
        elif name not in ("model", "config"):
            words += [flag, text if name == "seq" else text.replace(", ", ",")]  # "8, 192" is a list, and 8,192 unclear
    return shlex.join(words)
