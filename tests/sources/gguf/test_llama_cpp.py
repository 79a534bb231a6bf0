"""A GGUF under llama.cpp, which is its default engine."""

import shlex

import runcast


def test_the_files_own_tensors_are_priced_and_its_path_is_one_word_of_the_command(llama_gguf):
    path = llama_gguf("my model; ls.gguf", stored_as="q8_0")
    prediction = runcast.predict(path, on="ryzen-9-7950x", seq=8, new_tokens=8)
    assert (prediction.engine, prediction.quantize, prediction.file_bytes) == ("llama.cpp", "q8_0", path.stat().st_size)
    assert shlex.split(prediction.command)[:3] == ["llama-server", "--model", str(path)]
    assert not any("PyTorch" in note for note in prediction.notes)


def test_a_plan_keeps_the_file_and_another_type_takes_only_its_model(llama_gguf):
    path = llama_gguf(stored_as="q8_0")
    assert [each.quantize for each in runcast.plan(path, on="m1", seq=8, new_tokens=8).candidates] == ["q8_0"]
    smaller = runcast.predict(path, on="m1", quantize="q4_0", seq=8, new_tokens=8)
    assert smaller.file_bytes < 0.7 * path.stat().st_size
    assert "MODEL.gguf" in smaller.command
