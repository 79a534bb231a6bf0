import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from runcast.base.errors import RuncastError
from runcast.results.selection import Filter
from runcast.results.store import pool, queries, schema, tokens, writes
from runcast.results.store.database import Database


def models(database, **wanted):
    return [entry.record.model for entry in queries.each(database, Filter(**wanted))]


def test_migrations_give_todays_schema(database):
    with database.reading() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_adding_twice_adds_only_the_label(database, result):
    record = result(details={"note": "a\0b ☃"})
    assert writes.add_records(database, [record, record], label="a", local={"model": "x"}) == 1
    assert [writes.add_records(database, [record], label=label) for label in "ab"] == [0, 0]
    entry = queries.find(database, record.id[:5].upper())
    assert (entry.record, sorted(entry.labels), entry.local) == (record, ["a", "b"], {"model": "x"})
    with pytest.raises(RuncastError, match="no result has the id"):
        queries.find(database, "%")


def test_filters_combine_and_take_names_as_text(database, result):
    names = ["gpt2", "gpt2-large", "ResNet-50", "100%'; DROP TABLE records; --"]
    writes.add_records(
        database, [result(model=name, options={"batch": n + 1, "dtype": "amp-bf16"}) for n, name in enumerate(names)]
    )
    writes.add_records(database, [result(model="other", device="NVIDIA L4", status="failed")], label="x")
    assert models(database, model="GPT2") == ["gpt2"]
    assert models(database, model="gpt") == ["gpt2-large", "gpt2"]
    assert models(database, model="gpt", batch=2, dtype="AMP-BF16", source="runcast") == ["gpt2-large"]
    assert models(database, model="resnet50") == ["ResNet-50"]
    assert models(database, model="%") == models(database, model="'; drop") == names[3:]
    assert (
        models(database, device="l4") == models(database, status="failed") == models(database, label="x") == ["other"]
    )
    assert models(database, model="absent\0") == models(database, model="gpt2", label="x") == []


def test_pages_neither_skip_nor_repeat_while_records_arrive(database, result):
    writes.add_records(database, [result(model=f"m{n}") for n in range(150)])
    first = queries.page(database, Filter(model="m"), limit=100)
    writes.add_records(database, [result(model="m-late")])
    second = queries.page(database, Filter(model="m"), limit=100, before=first[-1].position)
    assert [entry.record.model for entry in first + second] == [f"m{n}" for n in reversed(range(150))]


@pytest.mark.parametrize("wanted", [{"model": "net", "status": "ok"}, {"batch": 1, "mode": "train"}, {"label": "x"}])
def test_a_filtered_page_is_read_from_the_index_of_its_first_filter(tmp_path, result, wanted):
    statements = []
    with Database(tmp_path / "s.db") as database:
        writes.add_records(database, [result()])
        sqlalchemy.event.listen(database._engine, "before_cursor_execute", lambda *call: statements.append(call[2:4]))
        queries.page(database, Filter(**wanted), limit=5)
    statement, values = next(each for each in statements if "ORDER BY" in each[0])
    with closing(sqlite3.connect(tmp_path / "s.db")) as connection:
        plan = str(connection.execute(f"EXPLAIN QUERY PLAN {statement}", values).fetchall())
    assert f"({next(iter(wanted))}=?" in plan
    assert "SCAN" not in plan
    assert "TEMP B-TREE" not in plan


def test_tokens_are_stored_hashed_and_can_be_revoked(database):
    token = tokens.create_token(database, "ci")
    with database.reading() as connection:
        assert token[8:] not in str(connection.execute(sqlalchemy.select(schema.tokens)).all())
    assert (tokens.token_owner(database, token), tokens.token_owner(database, token + "x")) == ("ci", None)
    with pytest.raises(RuncastError, match="already has a token"):
        tokens.create_token(database, "ci")
    tokens.revoke_token(database, "ci")
    assert tokens.token_owner(database, token) is None
    assert tokens.token_owner(database, tokens.create_token(database, "ci")) == "ci"
    assert tokens.token_owner(database, token) is None


def test_only_the_uploader_can_retract_or_restore(database, result):
    for name in ("first", "second"):
        tokens.create_token(database, name)
    record = result(model="secret")
    assert pool.accept_records(database, [record], "first") == pool.Receipt(1, 0, 0)
    assert pool.accept_records(database, [record], "second") == pool.Receipt(0, 1, 0)
    with pytest.raises(pool.NotYours):
        pool.retract(database, record.id, "second")
    assert pool.retract(database, record.id[:8], "first") == record.id
    assert models(database) == queries.known_names(database, "model", 9) == []
    assert pool.accept_records(database, [record], "second") == pool.Receipt(0, 0, 1)
    assert pool.accept_records(database, [record], "first") == pool.Receipt(1, 0, 0)
    assert pool.retracted_ids(database, after="", limit=9) == []


def test_a_device_name_belongs_to_its_first_uploader(database):
    for name in ("first", "second"):
        tokens.create_token(database, name)
    pool.accept_device(database, "lab-1", {"v": 1}, "first")
    newer = pool.accept_device(database, "lab-1", {"v": 2}, "first")
    with pytest.raises(pool.NotYours):
        pool.accept_device(database, "lab1", {"v": 3}, "second")
    assert pool.shared_devices(database, limit=9) == {newer: {"v": 2}}
    pool.retract(database, newer, "first")
    assert pool.shared_devices(database, limit=9) == {}


def test_a_newer_store_is_refused_and_left_alone(database, store):
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(RuncastError, match="newer runcast"):
        Database(store)


def test_other_files_are_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE accounts (id)")
    (tmp_path / "text.db").write_text("not a database, though long enough to have been one" * 9)
    for name, cause in [("other.db", "another program"), ("text.db", "not a database")]:
        before = Path(tmp_path, name).read_bytes()
        with pytest.raises(RuncastError, match=cause):
            Database(tmp_path / name)
        assert Path(tmp_path, name).read_bytes() == before


def test_an_unreachable_database_is_named_without_its_password(tmp_path):
    with pytest.raises(RuncastError, match="cannot use the store") as refusal:
        Database(f"postgresql://me:secret@/pool?host={tmp_path}")
    assert "secret" not in str(refusal.value)
