from runcast.base import progress


def test_the_time_left_leaves_out_a_slow_start(monkeypatch, capsys):
    moments = iter([0, 60, 70])  # a minute for the first item, then one a second
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(moments))
    token = progress.shown.set(True)
    try:
        with progress.progress("Timing", 101) as advance:
            advance(1)
            advance(10)
    finally:
        progress.shown.reset(token)
        monkeypatch.undo()
    assert capsys.readouterr().err.splitlines() == ["Timing: 1/101", "Timing: 11/101, about 0:01:30 left"]
