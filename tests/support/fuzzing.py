"""Seeded ways to spoil a file: its bytes, the rows of a run file, and the fields of its evidence."""

import contextlib
import math
import sqlite3

import msgspec
from msgspec import inspect

from gradwhy.evidence import Evidence

SMALL = [0, 0, 1, 1, 2, 3, 7, 40, 1000]
EXTREME = [-1, -(2**63), 2**31, 2**32 - 1, 10**12, 2**53, 2**63 - 1]
FLOATS = [0.0, 0.5, 1.0, -1.0, 1e-9, 5e-324, 1e308, -1e308, math.inf, -math.inf, math.nan]
TEXTS = [
    "",
    "a",
    "net.0.weight",
    ".",
    "`",
    "a.².b",
    "$\\x$",
    "\0\x1b[2J\n",
    "{0}%s",
    "界" * 300,
    "a." * 300,
    "*" * 40 + "!",
]
CELLS = [None, *SMALL, *EXTREME, *FLOATS, "", "x", "bfloat16", "complex64", "-1", "3,4", "0,99999999999", b"", bytes(8)]
EVIDENCE = inspect.type_info(Evidence)


def spoil_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.choice([index for index in chance.choices(range(len(data)), k=30) if data[index]] or [0])
        width, other = chance.choice([1, 2, 4, 8]), chance.randrange(len(data))
        number = (chance.choice(SMALL + EXTREME) % 256**width).to_bytes(width, chance.choice(["little", "big"]))
        edits = [(1, chance.randbytes(1)), (width, number), (width, data[other : other + width])]
        removed, added = chance.choice([*edits * 4, (0, number), (width, b"\0"), (len(data), b"\0")])
        data[at : at + removed] = added
    return bytes(data)


@contextlib.contextmanager
def editing(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        yield database


def spoil_rows(path, chance):
    with editing(path) as database:
        table = chance.choice(["run", "evidence", *["figures", "copies"] * 4])
        rows = database.execute(f"SELECT rowid, * FROM {table}")
        index = chance.randrange(1, len(rows.description))
        column, row = rows.description[index][0], chance.choice(rows.fetchall())
        value = chance.choice(CELLS)
        if isinstance(old := row[index], bytes) and chance.random() < 0.7:
            value = chance.choice([old[:-8], old * 2, old[::-1], spoil_bytes(old, chance)])
        where = chance.choice([f"rowid = {row[0]}", "1"])
        with contextlib.suppress(sqlite3.IntegrityError):
            database.execute(f"UPDATE OR REPLACE {table} SET {column} = ? WHERE {where}", (value,))


def spoil_evidence(path, chance):
    """Every value keeps its declared type, so that the file gets past the decoder and reaches the rules."""
    with editing(path) as database:
        (record,) = database.execute("SELECT record FROM evidence").fetchone()
        for process in range(chance.choice([1, 1, 1, 2])):
            evidence = msgspec.msgpack.decode(record)
            for _ in range(chance.randint(1, 6)):
                evidence = _varied(evidence, EVIDENCE, chance)
            if not process:
                database.execute("UPDATE evidence SET record = ?", (msgspec.msgpack.encode(evidence),))
            else:
                database.execute("INSERT INTO evidence VALUES (-1, ?)", (msgspec.msgpack.encode(evidence),))


def spoil_topics(evidence, topics, chance):
    kinds, evidence = {field.name: field.type for field in EVIDENCE.fields}, dict(evidence)
    for topic in chance.choices(topics, k=chance.randint(1, 6)):
        evidence[topic] = _varied(evidence[topic], kinds[topic], chance)
    return evidence


def _varied(value, kind, chance):
    """With one part, at any depth, made up anew."""
    if isinstance(kind, inspect.UnionType):
        kind = kind.types[0]
    if not value or chance.random() < 0.02:
        return _made_up(kind, chance)
    if isinstance(kind, inspect.StructType) and kind.array_like:
        at = chance.randrange(len(value))
        return [*value[:at], _varied(value[at], kind.fields[at].type, chance), *value[at + 1 :]]
    if isinstance(kind, inspect.StructType):
        weights = [8 if isinstance(value.get(field.name), dict | list) else 1 for field in kind.fields]
        (field,) = chance.choices(kind.fields, weights)
        return {**value, field.name: _varied(value.get(field.name), field.type, chance)}
    if isinstance(kind, inspect.DictType):
        key = chance.choice(list(value))
        return {**value, key: _varied(value[key], kind.value_type, chance)}
    if isinstance(kind, inspect.CollectionType):
        at = chance.randrange(len(value))
        return [*value[:at], _varied(value[at], kind.item_type, chance), *value[at + 1 :]]
    return _made_up(kind, chance)


def _made_up(kind, chance):
    match kind:
        case inspect.UnionType():
            return _made_up(chance.choice(kind.types), chance)
        case inspect.StructType(array_like=True):
            return [_made_up(field.type, chance) for field in kind.fields]
        case inspect.TupleType():
            return [_made_up(item, chance) for item in kind.item_types]
        case inspect.StructType():
            fields = [field for field in kind.fields if field.required or chance.random() < 3 / (len(kind.fields) + 2)]
            return {field.name: _made_up(field.type, chance) for field in fields}
        case inspect.DictType():
            return {
                _made_up(kind.key_type, chance): _made_up(kind.value_type, chance) for _ in range(chance.randrange(3))
            }
        case inspect.CollectionType():
            return [_made_up(kind.item_type, chance) for _ in range(chance.randrange(4))]
        case inspect.LiteralType():
            return chance.choice(kind.values)
    scalars = {inspect.IntType: SMALL * 4 + EXTREME, inspect.FloatType: FLOATS, inspect.StrType: TEXTS}
    return chance.choice({**scalars, inspect.BoolType: [False, True], inspect.NoneType: [None]}[type(kind)])
