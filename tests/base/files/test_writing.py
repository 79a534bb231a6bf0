import gzip
import json

import pytest

import runcast
from runcast import RuncastError
from runcast.base.files.writing import atomic_path, check_output, write_text


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    target = tmp_path / "run.json"
    write_text(target, "old")

    def interrupted():
        with atomic_path(target) as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("run.json", "old")]


def test_a_write_keeps_links_and_permissions_and_makes_folders(tmp_path):
    target = tmp_path / "new" / "run.json"
    write_text(target, "old")
    target.chmod(0o600)
    (tmp_path / "link").symlink_to(target)
    write_text(tmp_path / "link", "new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_an_output_that_cannot_be_used_is_refused_before_the_work(tmp_path):
    (tmp_path / "old").write_text("")
    for path, message in (
        (tmp_path, "is a folder"),
        (tmp_path / "old", "--overwrite"),
        (tmp_path / "old/a", "writable"),
    ):
        with pytest.raises(RuncastError, match=message):
            check_output(path, overwrite=False)


def test_of_two_writers_of_one_new_file_the_second_fails_and_both_outputs_survive(tmp_path):
    target = check_output(tmp_path / "run.json", overwrite=False)
    target.write_text("theirs")
    with pytest.raises(RuncastError, match=r"another program wrote .* this output is in .*run\.json"):
        write_text(target, "ours")
    assert target.read_text() == "theirs"
    assert sorted(each.read_text() for each in tmp_path.glob("[!.]*")) == ["ours", "theirs"]
    write_text(check_output(target, overwrite=True), "meant")
    assert target.read_text() == "meant"


def test_a_gz_name_gets_compressed_text_and_a_plain_file_of_that_name_still_opens(cli, llama, tmp_path):
    profile, path = llama(), tmp_path / "profile.json.gz"
    profile.save(path)
    text = gzip.decompress(path.read_bytes())
    assert runcast.load(path).macs == json.loads(text)["macs"] == profile.macs
    path.write_bytes(text)
    assert runcast.load(path).macs == profile.macs
    assert cli("predict", path, "--on", "l4", "--no-advice").status == 0
