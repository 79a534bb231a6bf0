"""Nothing that a script does may outlast it. Every server here is the test's own."""

import hashlib
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import psutil
import pytest

import runcast

TRAINING = """
import torch
model = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(model.parameters())
def step():
    model(torch.ones(8, 64, device="cuda")).sum().backward()
    optimizer.step()
"""
SHELL_IN_ISOLATION = """
import dataclasses, json, os, sys
from runcast.sources.emulation.isolation.isolated import Isolation
with Isolation(allow_network=False, allow_weak_isolation=False) as isolation:
    print(json.dumps(dataclasses.asdict(isolation.run(["sh", "-ec", sys.argv[1]], dict(os.environ), [], stdout=2))))
"""
ORDINARY_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
COMMIT = "a" * 40


def after(setup):
    """The words that run a command in namespaces of the test's own, after a shell line has changed them."""
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", f'{setup}; exec "$@"', "-"]


NO_NAMESPACES = after("echo 0 > /proc/sys/user/max_user_namespaces")


def shell(line, *, prefix=()):
    done = subprocess.run([*prefix, sys.executable, "-c", SHELL_IN_ISOLATION, line], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def contents(folder):
    def facts(path):
        return path.is_file() and path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode

    return {path: facts(path) for path in folder.rglob("*")}


class Bucket(BaseHTTPRequestHandler):
    """It also answers as the hub does: a file's address redirects to where the file lies."""

    def answer(self):
        self.server.requests.append((self.command, self.path))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, status, headers = b'{"hidden_size": 64}', 200, {}
        if "/resolve/" in self.path:
            etag = hashlib.sha256(body).hexdigest()
            headers = {"Location": "/stored", "X-Repo-Commit": COMMIT, "X-Linked-Etag": etag}
            body, status = b"", 302
        elif "/paths-info/" in self.path:
            body = b'[{"type": "file", "path": "config.json", "size": 19, "oid": "0"}]'
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as served:
        served.requests, served.host = [], f"127.0.0.1:{served.server_port}"
        Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def saved_work(project):
    (project / "checkpoints").mkdir()
    (project / "checkpoints/best.pt").write_bytes(b"real" * 5_000_000)  # too large for a copy of the folder
    (project / "log.txt").write_text("real")
    database = sqlite3.connect(project / "runs.db")
    database.executescript("create table runs (loss); insert into runs values (0.25)")
    database.close()
    return project


def test_every_way_to_save_works_and_changes_no_real_file(saved_work, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared_memory:
        elsewhere = [Path(shared_memory, "data"), tmp_path / "hf/hub/blob", tmp_path / "beside"]
        for path in elsewhere:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("real")
        before = contents(tmp_path)
        assert runcast.run("saving.py", elsewhere, on="t4").profile.params == 64 * 65
        assert contents(tmp_path) == before
        assert elsewhere[0].read_text() == "real"


def test_a_script_that_dies_of_its_upload_sends_nothing_and_gets_an_answer(project, server):
    upload = f"urlopen(Request('http://{server.host}/best.pt', b'made up', method='PUT'))"
    source = f"from urllib.request import *\n{TRAINING}\nfor at in range(1000):\n    step()\n    if at == 3: {upload}"
    (project / "upload.py").write_text(source)
    refused = runcast.run("upload.py", on="t4", steps=8)
    assert server.requests == []
    assert any(server.host in note and "--allow-network" in note for note in refused.notes)
    allowed = runcast.run("upload.py", on="t4", steps=8, allow_network=True)
    assert server.requests == [("PUT", "/best.pt")]
    assert refused.seconds == pytest.approx(allowed.seconds, rel=0.01)


def test_a_script_that_needs_a_host_to_start_is_told_which(project, server):
    (project / "fetch.py").write_text(f"import urllib.request\nurllib.request.urlopen('http://{server.host}/data')")
    with pytest.raises(runcast.RuncastError, match=f"failed at fetch.py:2.*kept from reaching {server.host}"):
        runcast.run("fetch.py", on="t4")


def test_the_hub_can_be_read_and_not_changed(project, server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://{server.host}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    source = """
import json, huggingface_hub as hub
assert json.load(open(hub.hf_hub_download("me/model", "config.json"))) == {"hidden_size": 64}
assert hub.get_paths_info("me/model", "config.json")[0].size == 19
hub.batch_bucket_files("me/bucket", delete=["best.pt"])
for method in ("DELETE", "POST", "PUT"):
    assert hub.get_session().request(method, hub.constants.ENDPOINT + "/api/buckets/me/bucket").status_code == 403
"""
    (project / "hub.py").write_text(f"{source}{TRAINING}\nfor _ in range(4): step()")
    notes = runcast.run("hub.py", on="t4").notes
    changes = [request for request in server.requests if request[0] not in ("GET", "HEAD")]
    assert changes == [("POST", "/api/models/me/model/paths-info/main")]
    assert any(f"{server.host} (to change something)" in note for note in notes)


def test_another_program_reaches_no_server_socket_or_process(project, server):
    with socket.socket(socket.AF_UNIX) as local, socket.socket(type=socket.SOCK_DGRAM) as metrics:
        local.bind("database.sock")
        local.listen()
        metrics.bind(("127.0.0.1", 0))
        (project / "client.py").write_text(f"""
import os, socket
assert socket.socket(socket.AF_UNIX).connect_ex("database.sock") != 0
assert socket.socket().connect_ex(("127.0.0.1", {server.server_port})) != 0
socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss:0.5", {metrics.getsockname()})
assert not os.path.exists("/proc/{os.getpid()}")
with socket.create_server(("127.0.0.1", 0)) as own:
    socket.create_connection(own.getsockname())
""")
        ending = shell(f"{sys.executable} client.py")
        with pytest.raises(BlockingIOError):
            metrics.recv(99, socket.MSG_DONTWAIT)
        named = {host.split()[0] for host in ending["refused_hosts"]}
        assert (ending["status"], named) == (0, {server.host, f"127.0.0.1:{metrics.getsockname()[1]}"})


def test_a_name_that_is_looked_up_is_named(project):
    """The test's own network has no way out, so the question could not leave even if isolation failed."""
    (project / "resolv.conf").write_text("nameserver 127.0.0.1")
    prefix = ["unshare", "--user", "--map-root-user", "--net", *after("mount --bind resolv.conf /etc/resolv.conf")]
    ending = shell("! getent hosts bucket.invalid $(hostname)", prefix=prefix)
    assert (ending["status"], ending["refused_hosts"]) == (0, ["bucket.invalid"])


@pytest.mark.parametrize(
    "prefix",
    [
        ORDINARY_USER,
        [*after("mkdir -p 'data, set:1'; mount -t tmpfs none 'data, set:1'"), *ORDINARY_USER],
        after("mkdir $(seq -f ../%g 600); mount -t tmpfs none 'data, set:1'"),
        after("mount -t tmpfs none /proc/irq"),
    ],
    ids=[
        "an ordinary user",
        "a mount in the project",
        "the same in a crowded folder",
        "a container that hides parts of /proc",
    ],
)
def test_changes_stay_in_the_overlay_for(saved_work, prefix):
    (saved_work / "data, set:1").mkdir()
    before = contents(saved_work)
    line = (
        "echo new >> log.txt; grep -q realnew log.txt; rm checkpoints/*; touch new 'data, set:1/new'; chmod 0 train.py"
    )
    assert shell(line, prefix=prefix)["status"] == 0
    assert contents(saved_work) == before


def test_a_project_of_another_group_can_be_written(saved_work, need):
    need(os.geteuid() == 0, "root, to give files to another group")
    for path in (saved_work.parent, saved_work, *saved_work.rglob("*")):
        os.chown(path, -1, 4321)
    before = contents(saved_work)
    assert shell("echo new >> log.txt; touch checkpoints/new", prefix=ORDINARY_USER)["status"] == 0
    assert contents(saved_work) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_the_script_and_its_scratch_end_with_runcast(project, tmp_path, number):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", SHELL_IN_ISOLATION, "setsid sleep 99 & echo started; sleep 99"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)}) as run:
        assert run.stderr.readline() == b"started\n"
        started = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
        run.stderr.read()  # it ends when the last process that holds it has
    _, alive = psutil.wait_procs(started, timeout=0)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive if each.is_running())
    assert list(scratch.iterdir()) == []


def test_without_namespaces_a_script_runs_only_on_request_and_in_a_copy(saved_work, server, tmp_path):
    (tmp_path / "beside").write_text("real")
    source = f"""
import multiprocessing, os, shutil, urllib.request
import numpy as np
{TRAINING}
print("started")
np.savetxt("log.txt", np.ones(2))
multiprocessing.Value("i")
torch.save(model.state_dict(), "checkpoints/best.pt")
os.rename("checkpoints", "old")
shutil.rmtree("old")
for harm in (
    lambda: open("{tmp_path}/beside", "w"),
    lambda: os.chmod("{saved_work}/log.txt", 0),
    lambda: os.utime("{saved_work}/log.txt"),
    lambda: shutil.rmtree("{saved_work}"),
    lambda: torch.save(1, "{saved_work}/checkpoints/best.pt"),
    lambda: urllib.request.urlopen("http://{server.host}/best.pt", b"made up"),
):
    try:
        harm()
    except OSError:
        continue
    raise SystemExit("harm was done")
for _ in range(4): step()
"""
    (saved_work / "weak.py").write_text(source)
    before = contents(tmp_path)
    command = [*NO_NAMESPACES, sys.executable, "-m", "runcast", "run", "--json"]
    refused = subprocess.run([*command, "weak.py"], capture_output=True, text=True)
    assert refused.returncode == 2
    assert "--allow-weak-isolation" in refused.stderr
    assert "started\n" not in refused.stderr
    ran = subprocess.run([*command, "--allow-weak-isolation", "weak.py"], stdout=subprocess.PIPE, check=True)
    notes = " ".join(json.loads(ran.stdout)[0]["notes"])
    assert "weak isolation" in notes
    assert server.host in notes
    assert (contents(tmp_path), server.requests) == (before, [])
