"""Measured records to show beside a prediction. With no store, this costs one look at the disk."""

from itertools import islice
from typing import TYPE_CHECKING, Any

from runcast.hardware.catalogue import is_named
from runcast.hardware.device import Device
from runcast.results.location import store_exists
from runcast.results.privacy import public_name
from runcast.trace.workload_options import Options

if TYPE_CHECKING:
    from runcast.results.benchmark_record import Record

_MAX_EXAMINED = 2000


def measured_records(
    model: str, options: Options, device: Device, *, params: int | None = None, limit: int = 5
) -> list[dict[str, Any]]:
    """The newest timings of this workload on this device, as JSON data. `options` are a trace's, so resolved."""
    if not store_exists():
        return []
    from runcast.results.selection import Filter, name_key
    from runcast.results.store.database import Database
    from runcast.results.store.queries import each

    name = public_name(model)
    with Database() as database:
        entries = islice(each(database, Filter(model=name, mode=options.mode, batch=options.batch)), _MAX_EXAMINED)
        matches = (
            brief_of(record)
            for record in (entry.record for entry in entries)
            if record.status == "ok" and record.median_seconds is not None
            if name_key(record.model) == name_key(name) and same_workload(record, options, params)
            if ran_on(record, device)
        )
        return list(islice(matches, limit))


def ran_on(record: "Record", device: Device) -> bool:
    if device.calibration is None:
        return is_named(device, record.device)
    machine = device.calibration.get("host", {}).get("hardware_id")
    on_cpu = record.choices.get("device") == "cpu"
    return (
        machine is not None
        and record.host.get("hardware_id") == machine
        and on_cpu == (device.architecture == "cpu")
        and (not on_cpu or record.choices.get("threads") == device.calibration.get("threads"))
    )


def stated_options(options: Options) -> dict[str, Any]:
    """Gives the options as a record holds them: only those that are set and that bear on the mode."""
    stated = {name: value for name, value in options.to_dict().items() if value}
    return {name: value for name, value in stated.items() if name != "optimizer" or options.mode == "train"}


def same_workload(record: "Record", options: Options, params: int | None) -> bool:
    wanted = stated_options(options)
    if record.source == "runcast":
        return record.options == wanted and (params is None or record.details.get("params") == params)
    # Other sources state less. What they do state must agree, and a text's length must be among it.
    if options.quantize:
        wanted["dtype"] = options.quantize
    return record.options.get("seq") == wanted.get("seq") and all(wanted.get(k) == v for k, v in record.options.items())


def brief_of(record: "Record") -> dict[str, Any]:
    """What is shown of a record beside a prediction."""
    return {
        "id": record.id,
        "median_seconds": record.median_seconds,
        "source": record.source,
        "library": record.choices.get("library"),
        "dtype": record.dtype,
        "measured_at": record.measured_at,
        "timed": record.timed,
    }
