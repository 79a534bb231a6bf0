import gzip
import json

import pytest

from runcast import RuncastError
from runcast.sources.profiler import events, kineto_file
from runcast.sources.profiler.reading import read_trace


@pytest.fixture
def text(gpu_job, tmp_path):
    """Of 2 steps with 300 kernels of 20 us each."""
    job = gpu_job()
    for _ in job.steps(2):
        for _ in range(300):
            job.operator("aten::relu", "relu_kernel", 20, [64, 64])
    return job.save(tmp_path / "clean.json").read_text()


def read(tmp_path, content, name="trace.json"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path)


def events_first(text):
    document = json.loads(text)
    return json.dumps({"traceEvents": document.pop("traceEvents"), **document})


SAVED_AS = {
    "plain": lambda text: text,
    "gzipped under a plain name": lambda text: gzip.compress(text.encode()),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "indented, with crlf": lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n"),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True),
    "events first": events_first,
    "whole numbers with a point": lambda text: json.dumps(json.loads(text, parse_int=float)),
    "numbers as text": lambda text: json.dumps(json.loads(text, parse_int=str)),
    "objects in arguments": lambda text: text.replace('"stream": 7', '"x": [{"name": 1}, {"name": 2}], "stream": 7'),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("piece", [2**14, 2**20])
def test_a_trace_reads_the_same_however_it_is_saved_and_cut(text, tmp_path, monkeypatch, form, piece):
    monkeypatch.setattr(kineto_file, "PIECE_CHARACTERS", piece)
    trace = read(tmp_path, SAVED_AS[form](text))
    assert (trace.device, len(trace.steps), len(trace.kernels)) == ("a100-sxm-80gb", 2, 600)
    assert trace.kernel_seconds == pytest.approx(300 * 20e-6)
    assert (trace.kernels[0].stream, trace.kernels[0].operator.inputs[0].shape) == (7, (64, 64))


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ('{"device": "cpu"}(12): run', '{"device": "cpu"}(12): run'),
        (r"torch\nn\cuda\utils.py(3): f", r"torch\nn\cuda\utils.py(3): f"),
        ("a\x01b", "a b"),
    ],
)
def test_names_and_values_that_kineto_does_not_escape_are_read(tmp_path, written, name):
    content = f"""{{ "schemaVersion": 1, "traceEvents": [
  {{
    "ph": "X", "cat": "kernel", "name": "{written}", "pid": 0, "tid": 7,
    "ts": 100, "dur": 25,
    "args": {{ "device": N/A, "blocks per SM": inf, "Process Group Description": , "stream": 7 }}
  }} ] }}"""
    (kernel,) = read(tmp_path, content).kernels
    assert (kernel.name, kernel.stream, kernel.seconds) == (name, 7, pytest.approx(25e-6))


@pytest.mark.parametrize("share", [0.0003, 0.01, 0.5, 0.9999])
@pytest.mark.parametrize("packed", [False, True])
def test_a_file_that_is_cut_short_is_called_truncated(text, tmp_path, share, packed):
    content = gzip.compress(text.encode()) if packed else text.encode()
    with pytest.raises(RuncastError, match="is truncated"):
        read(tmp_path, content[: int(share * len(content))])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("step,ms\n1,2\n", "not a JSON object"),
        (bytes(range(256)), "not a JSON object"),
        ('{"hidden_size": 768}', 'no "traceEvents"'),
        ('{"traceEvents": []}', "no operators and no kernels"),
        ('{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 1}]}', "no operators and no kernels"),
        ('{"traceEvents": [{"ph": "X", "ts": "soon"}]}', r"traceEvents\[\]\.ts"),
        ('{"traceEvents": [{"ph": "X"} {"ph": "X"}]}', "is damaged"),
        ('{"traceEvents": [{"args": {"device": ' + "[" * 10**5, "nested deeper"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_is_no_trace_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(RuncastError, match=cause):
        read(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(RuncastError, match=r"cannot read .*gone\.json: No such file"):
        read_trace(tmp_path / "gone.json")


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "trace.json").open("wb") as file:
        file.truncate(kineto_file.MAX_TRACE_BYTES + 1)
    with pytest.raises(RuncastError, match="larger than the limit of 4 GiB"):
        read_trace(tmp_path / "trace.json")


@pytest.mark.parametrize("filler", [b" ", b'{"ph": "M", "name": "' + b"x" * 100 + b'"},'], ids=["spaces", "events"])
def test_a_gzip_bomb_is_refused_by_its_start(tmp_path, filler):
    block = gzip.compress(filler * (2**23 // len(filler)))
    with pytest.raises(RuncastError, match="unpacks to more than the limit of 200 times its size"):
        read(tmp_path, gzip.compress(b'{"traceEvents": [') + block * 1000)


def test_the_limits_hold_for_what_a_file_unpacks_to(text, tmp_path, monkeypatch):
    monkeypatch.setattr(kineto_file, "PIECE_CHARACTERS", 2**12)
    with monkeypatch.context() as patch:
        patch.setattr(kineto_file, "MAX_TRACE_BYTES", len(text) // 2)
        with pytest.raises(RuncastError, match="larger than the limit"):
            read(tmp_path, gzip.compress(text.encode()))
    monkeypatch.setattr(kineto_file, "MAX_PIECE_CHARACTERS", 2**14)
    with pytest.raises(RuncastError, match="an event that is larger than the limit"):
        read(tmp_path, text.replace("relu_kernel", "k" * 2**15, 1))
    monkeypatch.setattr(events, "MAX_EVENTS", 1000)
    with pytest.raises(RuncastError, match="more than the limit of 1,000 events"):
        read(tmp_path, text)
