import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from runcast.base.errors import RuncastError
from runcast.sources.choosing import source_of
from runcast.sources.gguf import on_hub
from runcast.sources.gguf.hub_choice import chosen_file, tag_of
from runcast.sources.gguf.hub_names import HubName, parse_hub_name
from runcast.sources.inputs import ModelInputs

REPOSITORY = "owner/Tiny-GGUF"


class Hub(BaseHTTPRequestHandler):
    """One repository. Like the real hub, it redirects a download."""

    def do_GET(self):
        hub = self.server
        hub.asked.append((self.path, self.headers["Range"]))
        if hub.status:
            self.answer(hub.status, b"{}")
        elif self.path.startswith(f"/api/models/{REPOSITORY}/"):
            files = [path for path in hub.folder.rglob("*") if path.is_file()]
            listed = [{"rfilename": str(path.relative_to(hub.folder)), "size": path.stat().st_size} for path in files]
            self.answer(200, json.dumps({"id": REPOSITORY, "sha": hub.commit, "siblings": listed}).encode())
        elif self.path.startswith(prefix := f"/{REPOSITORY}/resolve/{hub.commit}/"):
            self.answer(302, b"", Location=f"/storage/{self.path.removeprefix(prefix)}")
        elif self.path.startswith("/storage/"):
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            with (hub.folder / self.path.removeprefix("/storage/")).open("rb") as file:
                file.seek(start)
                self.answer(206 if hub.has_ranges else 200, file.read(last + 1 - start))
        else:
            self.answer(404, b"{}")

    def answer(self, status, content, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, llama_gguf):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(folder=tmp_path / "hub", asked=[], commit="a" * 40, status=None, has_ranges=True)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tokenizer = {"tokenizer.ggml.tokens": [f"token {number}" for number in range(20_000)]}
        llama_gguf("hub/Tiny-Q4_K_M.gguf", keys=tokenizer, shapes={"output.weight": (2**22, 256)}, stored_as="q4_k")
        llama_gguf("hub/Q8_0/Tiny-Q8_0.gguf", stored_as="q8_0", split_max_tensors=8)
        yield server
        server.shutdown()


def file_of(name):
    return source_of(name, ModelInputs()).file


@pytest.mark.parametrize(
    ("name", "parsed"),
    [
        ("a/b-GGUF", HubName("a/b-GGUF")),
        ("a/b:Q4_K_M", HubName("a/b", tag="Q4_K_M")),
        ("hf.co/a/b", HubName("a/b")),
        ("hf.co/a/b:latest", HubName("a/b")),
        ("huggingface.co/a/b:UD-Q4_K_XL", HubName("a/b", tag="UD-Q4_K_XL")),
        ("a/b/Q8_0/c.gguf", HubName("a/b", file="Q8_0/c.gguf")),
        ("https://huggingface.co/a/b/resolve/v2/c.gguf?download=true", HubName("a/b", file="c.gguf", revision="v2")),
        ("https://huggingface.co/a/b-gguf/tree/main", HubName("a/b-gguf")),
        *(
            (name, None)
            for name in ("a/b", "gguf-org/b", "models/c.gguf", "src/model.py:make", "timm:a/b", "/a/b/c.gguf")
        ),
    ],
)
def test_names_on_the_hub_are_told_from_others(name, parsed):
    assert parse_hub_name(name) == parsed


@pytest.mark.parametrize(
    ("tag", "file", "printed_tag"),
    [
        ("", "m-Q8_0-00001-of-00002.gguf", "Q8_0"),
        ("f16", "m-F16.gguf", "m-F16"),  # llama.cpp would take the BF16 file for the tag F16
        ("bf16", "m-BF16.gguf", "BF16"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("m-BF16.gguf", "m-BF16.gguf", "BF16"),
    ],
)
def test_tag_picks_its_file(tag, file, printed_tag):
    files = ["mmproj-F16.gguf", "m-BF16.gguf", "m-F16.gguf", "m-UD-Q4_K_XL.gguf", "m-Q8_0-00002-of-00002.gguf"]
    assert (chosen_file(HubName("a/b", tag), files), tag_of(file, files)) == (file, printed_tag)


def test_only_the_header_is_fetched_and_only_once(hub):
    file, on_disk = file_of(REPOSITORY), file_of(hub.folder / "Tiny-Q4_K_M.gguf")
    assert (file.location, file.is_on_hub) == (f"{REPOSITORY}:Q4_K_M", True)
    assert (file.tensors, file.size_bytes) == (on_disk.tensors, on_disk.size_bytes)
    last_byte = max(int(wanted.rpartition("-")[2]) for _, wanted in hub.asked if wanted)
    assert last_byte < 5 * 2**20 < file.size_bytes / 100
    hub.asked.clear()
    for name in (REPOSITORY, f"hf.co/{REPOSITORY}:q4_k_m", f"{REPOSITORY}/Tiny-Q4_K_M.gguf"):
        assert vars(file_of(name)) == vars(file)
    assert hub.asked == []


def test_split_file_is_read_from_any_part(hub):
    file = file_of(f"{REPOSITORY}/Q8_0/Tiny-Q8_0-00003-of-00003.gguf")
    assert (file.location, file.tensors) == (f"{REPOSITORY}:Q8_0", file_of(hub.folder / "Q8_0").tensors)


def test_old_listing_is_renewed_and_serves_while_the_hub_is_down(hub, monkeypatch, llama_gguf):
    assert file_of(REPOSITORY).quantize == "q4_k"
    monkeypatch.setattr(on_hub, "LISTING_SECONDS", 0)
    llama_gguf("hub/Tiny-Q4_K_M.gguf", stored_as="q5_k")
    hub.commit, hub.status = "b" * 40, 503
    assert file_of(REPOSITORY).quantize == "q4_k"
    hub.status = None
    assert file_of(REPOSITORY).quantize == "q5_k"


def test_new_file_and_damaged_cache_are_fetched(hub, llama_gguf, runcast_home):
    file_of(REPOSITORY)
    llama_gguf("hub/Tiny-Q6_K.gguf", stored_as="q6_k")
    assert file_of(f"{REPOSITORY}:Q6_K").quantize == "q6_k"
    entries = list((runcast_home / "cache" / "gguf").iterdir())
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:20])
    assert (len(entries), file_of(REPOSITORY).quantize) == (3, "q4_k")


def test_what_the_hub_lacks_is_named(hub):
    (hub.folder / "Q8_0" / "Tiny-Q8_0-00002-of-00003.gguf").unlink()
    hub.has_ranges = False
    causes = {
        f"{REPOSITORY}:Q2_K": 'no GGUF for "Q2_K". It has Q8_0, Q4_K_M',
        f"{REPOSITORY}:Q8_0": "00002-of-00003.gguf is missing",
        "owner/Other-GGUF": "offers no such repository",
        REPOSITORY: "does not send parts of a file",
    }
    for name, cause in causes.items():
        with pytest.raises(RuncastError, match=cause):
            file_of(name)
    hub.status = 503
    with pytest.raises(RuncastError, match="cannot reach Hugging Face"):
        file_of("owner/Other-GGUF")


def test_mistyped_path_is_not_sent_to_the_hub(hub, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuncastError, match="no such file"):
        file_of("hub/Q8_0/absent.gguf")
    assert hub.asked == []
