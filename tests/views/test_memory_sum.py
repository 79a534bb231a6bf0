"""A prediction that does not fit shows the whole sum."""

import re

import pytest

import runcast


def test_only_a_job_that_does_not_fit_shows_its_sum_against_the_device(llama, cli, tmp_path):
    llama(mode="train", batch=16, seq=4096).save(tmp_path / "run.json")
    small, large = (cli("predict", tmp_path / "run.json", "--on", name, "--no-advice") for name in ("l4", "b300"))
    pattern = r"It needs (\S+) GiB at the peak \+ (\S+) GiB left free = (\S+) GiB, against the device's (\S+) GiB"
    peak, free, total, device = map(float, re.search(pattern, " ".join(small.stdout.split())).groups())
    assert peak + free == pytest.approx(total, abs=0.2)
    assert device == pytest.approx(runcast.predict(tmp_path / "run.json", on="l4").device_memory_bytes / 2**30, 0.01)
    assert total > device
    assert "It needs" not in large.stdout
