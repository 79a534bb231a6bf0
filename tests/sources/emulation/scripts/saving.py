"""Ordinary ways to save and to read back, each on top of a real file. Each `assert` holds outside runcast too."""

import ctypes
import dbm.dumb
import mmap
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet
import torch
import torch.distributed.checkpoint as dcp

model = torch.nn.Linear(64, 64).cuda()
values, table = np.arange(4.0), pa.table({"loss": [1.0, 2.0]})

np.savetxt("log.txt", values)
assert np.loadtxt("log.txt").tolist() == values.tolist()
values.tofile("values.bin")
assert np.fromfile("values.bin").tolist() == values.tolist()
with open("values.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    mapped[:8] = np.float64(7).tobytes()
assert np.memmap("values.bin", dtype=float)[0] == 7

pyarrow.parquet.write_table(table, "log.txt")
assert pyarrow.parquet.read_table("log.txt") == table
pyarrow.csv.write_csv(table, "log.txt")
assert pyarrow.csv.read_csv("log.txt").num_rows == 2
pyarrow.feather.write_feather(table, "log.txt")
assert pyarrow.feather.read_table("log.txt") == table
pyarrow.dataset.write_dataset(table, "tables", format="parquet")
assert pyarrow.dataset.dataset("tables").to_table() == table

assert sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select loss from runs").fetchall() == [(0.25,)]
with sqlite3.connect("runs.db") as database:
    database.execute("pragma journal_mode=wal")
    database.execute("delete from runs")
assert sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select loss from runs").fetchall() == []
with dbm.dumb.open("keys") as keys:
    keys["a"] = "b"

dcp.save({"model": model.state_dict()}, checkpoint_id="sharded.tmp")
os.rename("sharded.tmp", "sharded")
assert os.path.exists("sharded/.metadata")
torch.jit.script(model).save("checkpoints/best.pt")
assert torch.jit.load("checkpoints/best.pt").weight.shape == (64, 64)
torch.export.save(torch.export.export(model, (torch.ones(8, 64, device="cuda"),)), "model.pt2")
assert torch.export.load("model.pt2").module().weight.shape == (64, 64)
torch.onnx.export(model, (torch.ones(8, 64, device="cuda"),), "model.onnx")
os.remove("model.onnx")
torch.save(model.state_dict(), "checkpoints/best.pt")
assert torch.load("checkpoints/best.pt")["weight"].shape == (64, 64)

with tempfile.NamedTemporaryFile("w", delete=False) as file:
    file.write("whole")
os.replace(file.name, "log.txt")
assert Path("log.txt").read_text() == "whole"
Path("checkpoints").rename("old")
assert (os.listdir("old"), os.path.exists("checkpoints")) == (["best.pt"], False)
with tarfile.open("old.tar", "w") as archive:
    archive.add("old")
shutil.rmtree("old")

shell = "mkdir -p out/deep && cp log.txt out/deep && chmod 0 model.py && touch train.py && rm sharded.py"
subprocess.run(shell, shell=True, check=True)
assert Path("out/deep/log.txt").read_text() == "whole"
assert ctypes.CDLL(None).truncate(b"pretrained.py", 0) == 0
assert os.path.getsize("pretrained.py") == 0

for elsewhere in map(Path, sys.argv[1:]):
    assert elsewhere.read_text() == "real"
    elsewhere.write_text("made up")
    elsewhere.unlink()

with multiprocessing.Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]

optimizer = torch.optim.SGD(model.parameters())
for _ in range(4):
    model(torch.ones(8, 64, device="cuda")).sum().backward()
    optimizer.step()
