"""What a push is about to send, on stderr."""

from runcast.results.benchmark_record import SHORT_ID, flatten
from runcast.results.sharing import Outgoing
from runcast.views import record_text as text
from runcast.views.terminal.console import note

_RECORDS_SHOWN = 20
_FACTS_SHOWN = 40


def show_outgoing(outgoing: Outgoing, url: str) -> None:
    records = outgoing.records
    if outgoing.device is not None:
        note(f"To {url}, where anyone can read it: the device {outgoing.device['name']}, with its fitted timings.")
        hosts = [{"title": outgoing.device["title"], **(outgoing.device["calibration"] or {}).get("host", {})}]
    else:
        note(f"To {url}, where anyone can read them: {len(records):,} results, with their samples and workloads.")
        hosts = [{**record.host, **record.versions} for record in records]
    for record in records[:_RECORDS_SHOWN]:
        note(f"  {record.id[:SHORT_ID]}  {', '.join(filter(None, [record.model, text.workload_text(record)]))}")
    if len(records) > _RECORDS_SHOWN:
        note(f"  and {len(records) - _RECORDS_SHOWN:,} more")
    facts = dict.fromkeys(f"{name}: {text.value_text(name, v)}" for host in hosts for name, v in flatten(host).items())
    note("About the machines:")
    for fact in list(facts)[:_FACTS_SHOWN]:
        note(f"  {fact}")
    if len(facts) > _FACTS_SHOWN:
        note(f"  and {len(facts) - _FACTS_SHOWN:,} more facts")
    note("--dry-run prints every byte.")
