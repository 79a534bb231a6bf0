"""The ways to name a GGUF on the Hugging Face Hub. Telling them needs neither the hub nor the `gguf` package."""

import re
from typing import NamedTuple

from runcast.sources.workloads.naming import is_factory

_HUB_NAME = re.compile(
    r"(?P<host>(?:https?://)?(?:hf\.co|huggingface\.co)/|hf://)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<tag>\w[\w.-]*)|(?:/(?:blob|resolve)/(?P<revision>[\w.-]+))?/(?P<file>[^?]+\.gguf)(?:\?.*)?|/tree/main|/)?",
    re.IGNORECASE,
)


class HubName(NamedTuple):
    repository: str
    tag: str = ""  # a type such as Q4_K_M, or whatever else tells one file of the repository from the others
    file: str = ""
    revision: str = "main"


def parse_hub_name(name: str) -> HubName | None:
    """None for any other name, such as the id of a model that has a config.json."""
    found = _HUB_NAME.fullmatch(name)
    if not found or is_factory(name) or found["repository"].lower().endswith((".gguf", ".json", ".gz")):
        return None
    says_gguf = "gguf" in found["repository"].partition("/")[2].lower()
    is_ollama_name = (found["host"] or "").lower() == "hf.co/"
    if not (found["tag"] or found["file"] or says_gguf or is_ollama_name):
        return None
    tag = "" if (found["tag"] or "").lower() == "latest" else found["tag"]  # Ollama's word for no tag
    return HubName(found["repository"], tag or "", found["file"] or "", found["revision"] or "main")
