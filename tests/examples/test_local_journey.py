def test_run_on_your_own_machine(example, capsys):
    names = example("run_on_your_own_machine.py")
    models = [choice.model for choice in names["presets"].choices]
    # In 24 GB, 8 billion weights fit in 4 bits, and 70 billion do not fit even in 3.
    assert "llama-3.1-8b" in models
    assert "llama-3.1-70b" not in models
    best = names["best"]
    assert best.fits
    assert best.low_output_tokens_per_second >= 12
    assert capsys.readouterr().out.splitlines()[-1].startswith("llama-server ")
