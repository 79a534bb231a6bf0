"""The part of a plan's report that says how to start the best servers."""

from collections.abc import Iterator, Sequence

from runcast.jobs.planning.result import ServingChoice
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.simulation import run_of
from runcast.views.report import Code, Section, Table, table

_ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang"}
_NODES_SHOWN = 2


def deployment_sections(choice: ServingChoice) -> Iterator[Section]:
    decode = run_of(choice).replica
    if decode.prefill:
        yield _pools_table({"Prefill": decode.prefill, "Decode": decode})
    if not choice.command:
        return
    if decode.prefill and choice.prefill_command:
        commands = [choice.prefill_command, *choice.prefill_worker_commands]
        yield _servers(choice, decode.prefill.groups, " for prefill", commands)
    purpose = " for decode" if decode.prefill else ""
    yield _servers(choice, decode.groups, purpose, [choice.command, *choice.worker_commands])
    if choice.router_command:
        yield Code(title="Send the requests to this router:", text=choice.router_command)


def _pools_table(pools: dict[str, Replica]) -> Table:
    rows = [
        [
            name,
            f"{pool.groups:,}",
            f"{pool.group_devices:,}",
            _server_layout(pool),
            f"{pool.policy.max_requests:,}",
            f"{pool.policy.max_tokens:,}",
        ]
        for name, pool in pools.items()
    ]
    columns = ["Pool", ">Servers", ">GPUs each", "Layout of a server", ">Requests a replica", ">Tokens a step"]
    return table(columns, rows, title="The two pools", is_detail=True)


def _server_layout(pool: Replica) -> str:
    layout = pool.job.layout
    counts = {"tp": layout.tp, "pp": layout.pp, "ep": layout.ep, "dp attention": layout.dp_attention_size}
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count > 1) or "-"


def _servers(choice: ServingChoice, count: int, purpose: str, commands: Sequence[str]) -> Code:
    """The commands of a server's nodes differ only in a rank."""
    servers = "1 server" if count == 1 else f"{count:,} servers"
    title = f"Start {servers}{purpose} ({_ENGINE_TITLES.get(choice.engine, choice.engine)} {choice.engine_version})"
    if len(commands) > _NODES_SHOWN:
        title += f". A server has {len(commands)} nodes. These are its first two, and --json has all"
    elif len(commands) > 1:
        title += ", with one line on each node of a server"
    return Code(title=f"{title}:", text="\n".join(commands[:_NODES_SHOWN]))
