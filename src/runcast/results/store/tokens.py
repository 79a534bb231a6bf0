"""Tokens that allow writing to a pool. Only their hashes are stored."""

import hashlib
import re
import secrets

import sqlalchemy as sql

from runcast.base.errors import RuncastError
from runcast.results.store.database import Database
from runcast.results.store.schema import tokens


def _hash(token: str) -> str:
    # A token is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def create_token(database: Database, name: str) -> str:
    """A revoked name gets a new token, which may retract what the old one uploaded."""
    _check_name(name)
    token = f"runcast_{secrets.token_urlsafe(32)}"
    with database.writing() as connection:
        revoked = connection.scalar(sql.select(tokens.c.revoked).where(tokens.c.name == name))
        if revoked is False:
            raise RuncastError(f'"{name}" already has a token. To replace it, revoke it first.')
        statement = sql.update(tokens).where(tokens.c.name == name) if revoked else sql.insert(tokens)
        connection.execute(statement.values(name=name, sha256=_hash(token), revoked=False))
    return token


def revoke_token(database: Database, name: str) -> None:
    _check_name(name)
    with database.writing() as connection:
        if not connection.execute(sql.update(tokens).where(tokens.c.name == name).values(revoked=True)).rowcount:
            raise RuncastError(f'no token is named "{name}". `runcast results token list` shows the names.')


def list_tokens(database: Database) -> list[tuple[str, bool]]:
    """Each name, and whether it is revoked."""
    with database.reading() as connection:
        return [(row.name, row.revoked) for row in connection.execute(sql.select(tokens).order_by(tokens.c.name))]


def token_owner(database: Database, token: str) -> str | None:
    with database.reading() as connection:
        return connection.scalar(sql.select(tokens.c.name).where(tokens.c.sha256 == _hash(token), ~tokens.c.revoked))


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise RuncastError("a token's name must be 1 to 64 letters, digits, dots, dashes or underscores.")
