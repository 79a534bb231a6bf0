"""A GGUF on the Hugging Face Hub. Only its header is fetched, and what was read is kept."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from runcast.base.errors import RuncastError, describe
from runcast.base.files.home import home
from runcast.base.files.writing import atomic_path
from runcast.sources.gguf.header import Header, read_header
from runcast.sources.gguf.hub_choice import chosen_file, tag_of
from runcast.sources.gguf.hub_names import HubName
from runcast.sources.gguf.parts import check_all_there, joined, part_names
from runcast.sources.workloads.configs import HUB_TIMEOUT_SECONDS, http_status

T = TypeVar("T")

LISTING_SECONDS = 24 * 3600  # for which a repository's list of files is taken without asking again

_CACHE_VERSION = 1
_PARALLEL_PARTS = 8


@dataclass(frozen=True)
class _Listing:
    commit: str
    file_bytes: dict[str, int]  # of each GGUF, by its path
    listed_at: float


def read_from_hub(name: HubName) -> tuple[str, Header]:
    """The name that llama.cpp's -hf takes for this file, and its header over all its parts."""
    listing = _listing(name)
    files = list(listing.file_bytes)
    first = chosen_file(name, files)
    parts = part_names(first)
    check_all_there(parts, listing.file_bytes.__contains__)
    with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
        headers = list(pool.map(partial(_header, name.repository, listing), parts))
    return f"{name.repository}:{tag_of(first, files)}", joined([f"{name.repository}/{each}" for each in parts], headers)


def _listing(name: HubName) -> _Listing:
    entry = _entry("listing", name.repository, name.revision)
    kept = _kept(entry, _Listing)
    if kept and 0 <= time.time() - kept.listed_at < LISTING_SECONDS:
        with suppress(RuncastError):  # the file may have been added since
            chosen_file(name, list(kept.file_bytes))
            return kept

    import huggingface_hub as hub

    try:
        found = hub.model_info(
            name.repository, revision=name.revision, files_metadata=True, timeout=HUB_TIMEOUT_SECONDS
        )
    except Exception as error:  # the HTTP library, and so its errors, differ between releases of the client
        if kept and http_status(error) not in (401, 403, 404):
            return kept
        raise RuncastError(_why_not_read(name.repository, error)) from error
    sizes = {file.rfilename: file.size or 0 for file in found.siblings or () if file.rfilename.endswith(".gguf")}
    listing = _Listing(found.sha or name.revision, sizes, time.time())
    _keep(entry, listing)
    return listing


def _header(repository: str, listing: _Listing, file: str) -> Header:
    entry = _entry("header", repository, listing.commit, file)
    if kept := _kept(entry, Header):
        return kept
    read_range = partial(_fetch_range, repository, listing.commit, file)
    header = read_header(f"{repository}/{file}", listing.file_bytes[file], read_range)
    _keep(entry, header)
    return header


def _fetch_range(repository: str, commit: str, file: str, start: int, end: int) -> bytes:
    """The answer is streamed, so that a server that sends the whole file is left before it has."""
    from huggingface_hub import get_session, hf_hub_url, utils

    url = hf_hub_url(repository, file, revision=commit)
    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    session = get_session()
    # Before its release 1.0, the client's session is requests', where `stream` is a setting.
    request = session.stream if callable(session.stream) else partial(session.request, stream=True)
    try:
        with request("GET", url, headers=headers, timeout=HUB_TIMEOUT_SECONDS) as response:
            utils.hf_raise_for_status(response)
            if response.status_code == 206:
                return response.read() if hasattr(response, "read") else response.content
    except Exception as error:
        raise RuncastError(_why_not_read(repository, error)) from error
    raise RuncastError(
        f"the server of {repository} does not send parts of a file, so the header of {file} cannot be read alone. "
        "Download the file, and give its path."
    )


def _why_not_read(repository: str, failure: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(failure, errors.GatedRepoError):
        return f"{repository} is gated on Hugging Face. Accept its terms there and set HF_TOKEN."
    if isinstance(failure, errors.HFValidationError) or http_status(failure) in (401, 403, 404):
        return (
            f'unknown GGUF: "{repository}" is not on this machine, and Hugging Face offers no such repository '
            "or revision (a private one needs HF_TOKEN)."
        )
    return (
        f"cannot reach Hugging Face to read the header of {repository} ({describe(failure)}). "
        "Check the network, or give the path of a GGUF on this machine."
    )


def _entry(*key: str) -> Path | None:
    if os.environ.get("RUNCAST_NO_CACHE"):
        return None
    digest = hashlib.sha256(repr((_CACHE_VERSION, os.environ.get("HF_ENDPOINT"), *key)).encode()).hexdigest()
    return home() / "cache" / "gguf" / f"{digest}.msgpack"


def _kept(entry: Path | None, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(entry.read_bytes(), type=kind) if entry else None
    except (OSError, ValueError, msgspec.DecodeError):  # absent or damaged
        return None


def _keep(entry: Path | None, value: object) -> None:
    if entry:
        with suppress(RuncastError, OSError), atomic_path(entry) as path:  # a full or read-only disk costs only time
            path.write_bytes(msgspec.msgpack.encode(value))
