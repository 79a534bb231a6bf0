def test_explain_a_trace(example):
    explanation = example("explain_a_trace.py")["explanation"]
    # Each of a batch's 32 samples sleeps for 2 ms.
    assert explanation.breakdown_seconds["loading"] >= 0.064
    assert "loader" in [finding.kind for finding in explanation.findings]
    t4, h100 = explanation.predictions
    assert t4.kernel_seconds > h100.kernel_seconds > 0
