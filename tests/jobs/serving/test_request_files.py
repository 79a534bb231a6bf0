import pytest

from runcast import RuncastError
from runcast.jobs.serving.request_files import read_requests

EXPECTED = [(600, 20, 0.0), (30, 5, 1.5)]


def rows_of(listed):
    arrivals = [None] * len(listed) if listed.arrivals is None else listed.arrivals.tolist()
    return list(zip(listed.prompts.tolist(), listed.outputs.tolist(), arrivals, strict=True))


def read(tmp_path, text, **how):
    (path := tmp_path / "requests").write_text(text, encoding="utf-8")
    return rows_of(read_requests(path, **how))


@pytest.mark.parametrize(
    "text",
    [
        "arrival_s,input_tokens,output_tokens\n10,600,20\n11.5,30,5\n",
        "Our traffic\n\nOutput Tokens;Input Tokens;Arrival s\r\n5;30;1,5\r\n\r\n20;600;0\r\n",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,600,20\n2023-11-16 18:15:48.0000000,30,5",
        "timestamp,input_tokens,output_tokens\n30.11.2023 23:59:59,600,20\n01.12.2023 0:00:00.5,30,5",
        '{"timestamp": 0, "input_length": 600, "output_length": 20}\n\n'
        '{"timestamp": 1500, "input_length": 30, "output_length": 5, "hash_ids": [7]}\n',
    ],
    ids=["plain", "spreadsheet", "azure", "day first", "mooncake"],
)
def test_each_spelling_gives_the_same_requests(tmp_path, text):
    assert read(tmp_path, text) == EXPECTED


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("created_at", "2024-05-10T18:17:03Z", "2024-05-10T20:17:04.5+02:00"),
        ("createdAt", "1715365023", "1715365024.5"),
        ("Time", "2024-05-10 18:17:03 UTC", "2024-05-10 18:17:04.5 UTC"),
        ("time", "1715365023000", "1715365024500"),
        ("Time (ms)", "0", "1500"),
        ("arrived_at", "0", "1.5"),
        ("timestamp", "1715365023000000", "1715365024500000"),
        ("Date,Time", "2024-05-10,23:59:59", "2024-05-11,00:00:00.5"),
        ("finished_at,started_at", "9,1715365023", "8,1715365024.5"),
    ],
)
def test_an_arrival_is_read_under_its_usual_names_and_units(tmp_path, column, first, second):
    assert read(tmp_path, f"{column},input_tokens,output_tokens\n{first},600,20\n{second},30,5\n") == EXPECTED


def test_a_unix_time_is_not_taken_for_mooncakes_milliseconds():
    rows = [(1715365023, 600, 20), (1715365024.5, 30, 5)]
    names = ("timestamp", "input_length", "output_length")
    assert rows_of(read_requests([dict(zip(names, row, strict=True)) for row in rows])) == EXPECTED


def test_a_duration_is_no_arrival_and_a_rate_needs_none():
    lengths = {"input_tokens": 5, "output_tokens": 2}
    assert rows_of(read_requests([lengths | {"response_time": 3}])) == [(5, 2, None)]
    assert rows_of(read_requests([lengths | {"time": 3}], timed=False)) == [(5, 2, None)]


def shared_tokens(*requests):
    rows = [{"input_length": tokens, "output_length": 1, "hash_ids": ids} for tokens, ids in requests]
    return read_requests(rows).sharing.tokens.tolist()


def test_only_whole_blocks_of_a_prompt_can_be_shared():
    assert shared_tokens((1100, [4, 5, 6]), (1200, [4, 5, 6])) == [1024, 1024]


def test_a_block_is_shared_only_after_equal_blocks():
    assert shared_tokens((1536, [1, 2, 3]), (1536, [1, 9, 3]), (1024, ["a", 2])) == [512, 512, 0]


def test_the_size_of_a_block_follows_from_how_many_ids_a_prompt_has():
    assert shared_tokens((64, [1, 2, 3, 4]), (70, [1, 2, 3, 8, 9])) == [48, 48]


def test_a_turn_shares_the_last_answer_only_if_it_is_long_enough_to_hold_it():
    turns = [("a", 100, 50), ("b", 70, 5), ("a", 170, 40), ("a", 180, 9), ("a", 60, 9), ("", 500, 9)]
    names = ("Conversation ID", "input_tokens", "output_tokens")
    sharing = read_requests([dict(zip(names, turn, strict=True)) for turn in turns]).sharing
    assert sharing.tokens.tolist() == [150, 0, 170, 170, 0, 0]
    assert sharing.previous.tolist() == [-1, -1, 0, 2, -1, -1]


def test_a_model_without_tokens_needs_only_times(tmp_path):
    assert read(tmp_path, "Uploads\n\nArrival (ms)\n0\n1500\n", lengths=()) == [(1, 1, 0), (1, 1, 1.5)]


def test_one_model_in_any_case_is_no_mixture(tmp_path):
    assert read(tmp_path, "arrival_s,Model,input_tokens,output_tokens\n0,GPT-4,600,20\n1.5,gpt-4,30,5") == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input_tokens,output_tokens\n", "holds no requests"),
        ("input_tokens,other\n1,2\n", "output_tokens"),
        ("input_tokens,output_tokens\n5,5\n-1,2\n", "line 3: input_tokens must be a whole number"),
        ("input_tokens,output_tokens\n#DIV/0!,2\n5,5\n", "line 2: input_tokens"),
        ("input_tokens,output_tokens\nmany,2\n", "line 2: input_tokens"),
        ("arrival_s,input_tokens,output_tokens\n1,5,5\n,5,5\n", "line 3: some requests have an arrival time"),
        ("arrival_s,input_tokens,output_tokens\n1,5,5\n-2,5,5\n", "line 3: the time of arrival is negative"),
        ('{"timestamp": -5, "input_length": 1, "output_length": 1}', "line 1: the time of arrival is negative"),
        ("model,input_tokens,output_tokens\na,5,5\nb,5,5\n", 'line 3: .* several models, such as "a" and "b"'),
        ('{"input_length": 1, "output_length": 1, "hash_ids": [[1]]}', "hash_ids must be a list of numbers"),
        ("time,input_tokens,output_tokens\n1.5,5,5\n", "arrival_s or arrival_ms"),
        ("logged_at,input_tokens,output_tokens\n1,5,5\n", '"logged_at" may be the time of arrival'),
        ("sent,input_tokens,output_tokens\n0.5,5,5\n1.5,5,5\n7,5,5\n", '"sent" may be the time of arrival'),
        ("Zeit,input_tokens,output_tokens\n10.05.2024 18:17,5,5\n", '"zeit" may be the time of arrival'),
        ("timestamp,input_tokens,output_tokens\n1500,5,5\n", "arrival_s or arrival_ms"),
        ("timestamp,input_tokens,output_tokens\n1/2/2024 10:00,5,5\n2/2/2024 10:00,5,5", "the day or the month first"),
        ('{"input_tokens": 1, "output_tokens": 1}\n{"input_tokens": ', "line 2"),
    ],
)
def test_a_malformed_file_names_the_cause(tmp_path, text, cause):
    with pytest.raises(RuncastError, match=cause):
        read(tmp_path, text)


def test_counters_and_numbers_that_do_not_only_rise_are_no_times(tmp_path):
    rows = read(tmp_path, ",request_id,score,input_tokens,output_tokens\n0,7,0.5,5,5\n1,8,0.9,6,6\n2,9,0.1,7,7\n")
    assert rows == read(tmp_path, "input_tokens,output_tokens\n5,5\n6,6\n7,7\n")
