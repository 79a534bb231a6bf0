"""What the commands of all engines share. A word in capitals is for the user to fill in, and a note says with what."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from runcast.runtimes.passes.quantize import is_as_stored
from runcast.runtimes.server_start import DeploymentStart, ServerStart
from runcast.runtimes.shell_words import Flags

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "tf32": "float32"}
HEAD_NODE, OWN_NODE, DRAFT_MODEL = "HEAD_NODE_IP", "NODE_IP", "DRAFT_MODEL"
_SERVER_URLS, _PREFILL_URL, _DECODE_URL = "SERVER_URLS", "PREFILL_URL", "DECODE_URL"


def checkpoint_argument(start: ServerStart) -> str:
    name = start.checkpoint.name
    return f"./{name}" if name.startswith("-") else name


def weights_flags(start: ServerStart, notes: list[str]) -> Flags:
    options, flags = start.trace.options, Flags()
    if options.compute_dtype != "bf16":
        flags["dtype"] = DTYPES[options.compute_dtype]
    stored = {each.quantized for each in start.trace.parameters if each.quantized}
    if options.quantize == "fp8" and not stored:
        flags["quantization"] = "fp8"
    elif not is_as_stored(start.trace):
        weights = options.quantize or options.compute_dtype
        notes.append(f"The command needs a checkpoint with {weights} weights in place of this one.")
    if options.trust_remote_code:
        flags["trust-remote-code"] = True
    return flags


def stretched_config(start: ServerStart, context: int | None, *, as_rope_scaling: bool) -> str | None:
    """The changes to the checkpoint's config, in JSON, if only YaRN gives it that context."""
    checkpoint = start.checkpoint
    if not (context and checkpoint.context and context > checkpoint.context):
        return None
    stretched = start.trace.max_context or context
    yarn = {
        "rope_type": "yarn",
        "factor": stretched / checkpoint.context,
        "original_max_position_embeddings": checkpoint.context,
    }
    if as_rope_scaling:  # as transformers 4 has it
        changes: dict[str, Any] = {"rope_scaling": yarn}
    else:
        changes = {"rope_parameters": yarn | {"rope_theta": checkpoint.rope_theta}}
    return json.dumps(changes | {"max_position_embeddings": stretched})


def needs_draft_model(start: ServerStart, notes: list[str]) -> bool:
    if start.trace.checkpoint.has_draft_layers:
        return False
    notes.append(f"The checkpoint has no layers that draft. Put an EAGLE model in place of {DRAFT_MODEL}.")
    return True


def server_url_flags(deployment: DeploymentStart) -> Flags:
    """The routers of vLLM and SGLang name these alike."""
    if deployment.prefill:
        return {"prefill": _PREFILL_URL, "decode": _DECODE_URL}
    return {"worker-urls": _SERVER_URLS}


def address_notes(deployment: DeploymentStart, commands: Sequence[str]) -> Iterator[str]:
    """On the addresses in those commands."""
    pools = [each for each in (deployment.prefill, deployment.decode) if each]
    if any(HEAD_NODE in command for command in commands):
        yield f"A server spans nodes. Put the address of its first node in place of {HEAD_NODE}."
    if any(OWN_NODE in command.replace(HEAD_NODE, "") for command in commands):
        yield f"In place of {OWN_NODE}, put the address by which the other nodes reach the one that runs the command."
    if deployment.prefill:
        yield f"Give the router --prefill {_PREFILL_URL} or --decode {_DECODE_URL} once for each server of that pool."
    elif deployment.needs_router:
        yield f"Put the URLs of all the servers in place of {_SERVER_URLS}."
    if sum(each.servers for each in pools if each.layout.devices < each.node_devices) > 1:
        yield "Servers that share a node each need their own GPUs and their own ports."
