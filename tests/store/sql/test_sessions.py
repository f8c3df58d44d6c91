"""A session is told of transactions and tables, and never reads them out of SQL."""

import ast
import re
from contextlib import closing
from pathlib import Path

import pytest

import fednode
from fednode.store import schema
from fednode.store.sql.urls import database_at
from fednode.store.tables.values import APPENDED, HELD_SPANS
from tests.support.peers import BANK

PACKAGE = Path(fednode.__file__).parent
SCRUBBED = {table.name: table.column for table in APPENDED} | {HELD_SPANS: "proposals"}


def test_only_the_databases_spell_a_transaction_or_a_new_table():
    """Given to `run`, one would slip past the PostgreSQL writer's checks."""
    spelt = re.compile(r"\s*(BEGIN|COMMIT|ROLLBACK|SAVEPOINT|RELEASE|CREATE TABLE)\b")
    found = {
        path.relative_to(PACKAGE).parent.as_posix()
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and spelt.match(str(node.value))
    }
    assert found == {"store/sql"}


def shape_of(session, table):
    indexes = {
        (*kind, tuple(session.all("SELECT * FROM pragma_index_xinfo(?)", (name,))))
        for _, name, *kind in session.all("SELECT * FROM pragma_index_list(?)", (table,))
    }
    return session.all("SELECT * FROM pragma_table_xinfo(?)", (table,)), indexes


@pytest.mark.parametrize("table", SCRUBBED)
def test_a_copy_in_sqlite_has_the_same_columns_and_indexes(tmp_path, table):
    database = database_at("", tmp_path)
    with closing(database.writer()) as session:
        schema.prepare(session, BANK, "sha256")
        files, original = database.files(None), shape_of(session, table)
        for _ in range(3):
            files.make_like(session, table, "copy")
            session.run(f"DROP TABLE {table}")
            files.rename(session, "copy", table)
            assert shape_of(session, table) == original


def test_postgresql_keeps_no_samples_of_values_in_a_table_or_its_copy(tmp_path, postgres):
    sql = "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass(?) AND attnum > 0"
    database = database_at(postgres, tmp_path)
    with closing(database.writer()) as session:
        schema.prepare(session, BANK, "sha256")
        for table, column in SCRUBBED.items():
            database.files(None).make_like(session, table, f"{table}_new")
            for name in (table, f"{table}_new"):
                assert session.all(f"{sql} AND attstattarget = 0", (name,)) == [(column,)]
