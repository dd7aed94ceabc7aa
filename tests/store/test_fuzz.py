"""Whatever is in a run file or a checkpoint, reading it gives a result or a refusal of one line."""

import io
import os
import random
import struct
import zipfile
from collections import Counter

import fuzzing
import msgspec
import numpy as np
import pytest
import torch
from harness import run_source
from paths import OLD_RUN_FILES
from safetensors.torch import save_file

import gradwhy
from gradwhy import store
from gradwhy.api.results import Report
from gradwhy.checkpoints import params
from gradwhy.checkpoints.compare import compare
from gradwhy.cli import main
from gradwhy.config import matches
from gradwhy.errors import InputError
from gradwhy.present import diff, diff_json, html, json, terminal
from gradwhy.runs import reading

VERSION_1 = (OLD_RUN_FILES / "version1.gradwhy").read_bytes()
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
MANY = "WITH RECURSIVE n(i) AS (SELECT 100 UNION ALL SELECT i + 1 FROM n LIMIT 2000)"

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(VERSION_1)
    return tmp_path / "file"


def outcome(read, *arguments):
    try:
        read(*arguments)
    except InputError as error:
        assert str(error).isprintable()
        assert len(str(error)) < 600
        return "refused"
    return "read"


def read_run(path):
    recording = reading.open_path(path)
    report, history = recording.report(), recording.history()
    assert "\x1b" not in terminal.render(report)
    assert json.render(report) and html.page(report, None) and repr(history)
    assert len({len(column) for column in history.loss.values()}) == 1
    assert (Report(report).loss is None) == (not report.losses)
    for track in history.values():
        assert len({len(series) for series in track.figures.values()}) == 1
        assert not track.kept or len(track.values) == len(track.steps)


def spoil_run_bytes(path, chance):
    path.write_bytes(fuzzing.spoil_bytes(VERSION_1, chance))


def set_evidence(path, **fields):
    with fuzzing.editing(path) as database:
        evidence = msgspec.msgpack.decode(database.execute("SELECT record FROM evidence").fetchone()[0])
        database.execute("UPDATE evidence SET record = ?", (store.encode(evidence | fields),))


@pytest.mark.parametrize("spoil", [spoil_run_bytes, fuzzing.spoil_rows, fuzzing.spoil_evidence])
def test_a_spoilt_run_file(path, spoil):
    outcomes = set()
    for seed in range(80):
        path.write_bytes(VERSION_1)
        spoil(path, random.Random(seed))
        outcomes.add(outcome(read_run, path))
    assert outcomes == {"read", "refused"}


TRAINS_AND_VALIDATES = """
net = nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for step in range(20):
    x = torch.randn(8, 4)
    optimizer.zero_grad()
    F.mse_loss(net(x), x[:, 0]).backward()
    optimizer.step()
    with torch.no_grad():
        F.mse_loss(net(x), x[:, :1])
"""


def test_spoilt_records_of_a_loss(path):
    recorded = msgspec.msgpack.decode(store.encode(run_source(TRAINS_AND_VALIDATES).evidence))
    topics = ["curves", "objectives", "validations"]
    assert all(recorded[topic] for topic in topics)
    outcomes = Counter()
    for seed in range(150):
        set_evidence(path, **fuzzing.spoil_topics(recorded, topics, random.Random(seed)))
        outcomes[outcome(read_run, path)] += 1
    assert outcomes["read"] > 50 and outcomes["refused"] > 10


def test_extreme_figures_and_copies_can_be_drawn(path):
    odd = np.resize(fuzzing.FLOATS, (4, 5))
    with fuzzing.editing(path) as database:
        database.execute("UPDATE figures SET figures = ? WHERE length(figures) = 160", (odd.tobytes(),))
        database.execute("UPDATE copies SET dtype = 'float64', shape = '4,5', data = ?", (odd.tobytes(),))
    page, document = path.with_name("page.html"), path.with_name("report.json")
    assert main(["show", str(path), "--html", str(page), "--json", str(document)]) == 1
    assert page.read_text().count("data:image/png") == 2


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"DROP TABLE evidence; CREATE VIEW evidence AS {ENDLESS} SELECT i process, i record FROM n", "altered"),
        (
            "DROP TABLE run; CREATE TABLE run (id, settings AS (zeroblob(999999999))); INSERT INTO run VALUES (1)",
            "altered",
        ),
        ("DELETE FROM run", "no id"),
        ("UPDATE figures SET step = 9e999 WHERE rowid = 1", "a step is not a count"),
        ("UPDATE copies SET step = -step", "a step is not a count"),
        ("UPDATE copies SET dtype = 'object'", "unknown type"),
        ("UPDATE copies SET shape = '99999999999'", "cannot reshape"),
        ("UPDATE copies SET shape = '0,2000000000000000000', data = x''", "do not fit in one array"),
        ("UPDATE figures SET figures = x'00'", "damaged"),
        (f"{MANY} INSERT INTO figures SELECT process, i, x'', x'' FROM n, evidence", "figures for"),
    ],
)
def test_odd_tables_are_refused(path, script, cause):
    with fuzzing.editing(path) as database:
        database.executescript(script)
    with pytest.raises(InputError, match=cause):
        read_run(path)


def test_a_new_run_replaces_views_and_triggers(path):
    with fuzzing.editing(path) as database:
        database.execute("CREATE TRIGGER refuse BEFORE INSERT ON evidence BEGIN SELECT raise(FAIL, 'no'); END")
    assert gradwhy.load(path).report.steps == 40
    with fuzzing.editing(path) as database:
        database.executescript("DROP TABLE run; CREATE VIEW run AS SELECT 'new' id")
    writer = store.Writer(path, "new", 1, {})
    writer.write(store.encode({"steps": 7}), {})
    writer.close()
    assert gradwhy.load(path).report.steps == 7


def test_pages_that_repeat_their_rows_are_refused(path):
    with fuzzing.editing(path) as database:
        (root,) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'evidence'").fetchone()
    data, size = bytearray(VERSION_1), int.from_bytes(VERSION_1[16:18])
    place = slice((root - 1) * size, root * size)
    for _ in range(10):  # the root moves to the end, and a page with 101 pointers to it takes its place
        data += data[place]
        child = len(data) // size
        header = struct.pack(">BHHHBI", 5, 0, 100, size - 5, 0, child) + struct.pack(">H", size - 5) * 100
        data[place] = header.ljust(size - 5, b"\0") + struct.pack(">IB", child, 1)
    data[28:32] = (len(data) // size).to_bytes(4)
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"more bytes than it has|malformed"):
        gradwhy.load(path)


def curve(*points, **series):
    return {"curves": [{"id": 1, "site": None, "series": {"points": points, **series}}]}


def criterion(**fields):
    return {"objectives": {1: {"criteria": [{"kind": "binary", "op": "", "site": None, **fields}]}}}


def broadcast(**fields):
    sound = {"op": "sub", "site": None, "shapes": [[2, 1], [2]], "result": [2, 2]}
    return {"objectives": {1: {"broadcasts": [sound | fields]}}}


def test_a_loss_may_have_any_value(path):
    set_evidence(path, **curve(*([step, 1, value, value, value] for step, value in enumerate(fuzzing.FLOATS))))
    read_run(path)
    np.testing.assert_equal(gradwhy.load(path).history.loss["loss"], fuzzing.FLOATS)


def nested_site(depth):
    return {"file": "a", "line": 1, "library": nested_site(depth - 1) if depth else None}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ranks": 10**12}, "claims 1,000,000,000,000 ranks"),
        ({"parameters": {1: {"id": 1, "shape": [2**62] * 3}}}, "impossible shape"),
        ({"last_backward": nested_site(200)}, "nested too deeply"),
        ({"explanation": {"backwards": [{"site": None, "shared": [{"parameters": []}]}]}}, "rows missing"),
        (curve([3], [3]), "out of order"),
        (curve([-1]), "impossible count or step"),
        (curve([2**63]), "impossible count or step"),
        (curve([0, -1]), "impossible count or step"),
        (curve([0], width=0), "impossible count or step"),
        (curve(*([step] for step in range(1000))), "1,000 points"),
        (curve([0, 1, "high"]), "Expected `float`"),
        ({"curves": curve([0])["curves"] * 5000}, "5,000 loss curves"),
        ({"curves": [{"id": 1, "site": None, "passes": -1}]}, "impossible count or step"),
        ({"validations": [{"kind": "binary", "site": None, "series": {"points": [[2], [1]]}}]}, "out of order"),
        (criterion(batches=-1), "impossible count or step"),
        (criterion(shape=[-1]), "a prediction has an impossible shape"),
        (criterion(scores=[[0, 1, 1.0, 1.0]] * 200), "200 scores"),
        (broadcast(result=[1] * 99), "a broadcast has an impossible shape"),
        (broadcast(operands=[0, 7]), "operands that no op has"),
        ({"ending": "\x1b" * 9999}, "damaged"),
    ],
)
def test_odd_evidence_is_refused(path, capsys, fields, cause):
    set_evidence(path, **fields)
    assert main(["show", str(path)]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert message[:-1].isprintable()


def test_long_texts_are_cut_short(path):
    set_evidence(path, notes=["x" * 10**6])
    assert gradwhy.load(path).report.notes == ["x" * 1000]


def test_a_saved_glob_with_many_stars_is_matched_at_once(path):
    with fuzzing.editing(path) as database:
        database.execute("UPDATE run SET settings = ?", (store.encode({"ignore_parameters": ["*" * 60 + "!"]}),))
    assert gradwhy.load(path).report.verdict == "problems"
    assert [matches("net.a[0].b.a", glob) for glob in ("a[?]*.*a", "*a*a*", "*a*a*a", "n*b")] == [
        True,
        True,
        False,
        False,
    ]


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.gradwhy")
    for given in (tmp_path, tmp_path / "pipe.gradwhy"):
        with pytest.raises(InputError, match="not a regular file"):
            gradwhy.load(given)


def save_params(state, path):
    """As MXNet does; the tests that have MXNet check the reader against the real thing."""
    data = params.MAGIC + struct.pack("<Q", len(state))
    for tensor in state.values():
        data += struct.pack(f"<Iii{tensor.ndim}q3i", 0xF993FAC9, 0, tensor.ndim, *tensor.shape, 1, 0, 0)
        data += tensor.float().numpy().tobytes()
    names = [struct.pack("<Q", len(name)) + name.encode() for name in state]
    path.write_bytes(data + struct.pack("<Q", len(state)) + b"".join(names))


WRITERS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda state, path: save_file({name: value.contiguous() for name, value in state.items()}, path),
    "npz": lambda state, path: np.savez(path, **{name: value.numpy() for name, value in state.items()}),
    "params": save_params,
}


def spoil_checkpoint(data, chance):
    """A member of an archive is spoilt before it is packed, or its checksum would hide it from the parser."""
    if not data.startswith(b"PK") or chance.random() < 0.2:
        return fuzzing.spoil_bytes(data, chance)
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(packed, "w") as new:
        victim = chance.choice([name for name in old.namelist() if name.endswith((".pkl", ".npy"))])
        for name in old.namelist():
            new.writestr(name, fuzzing.spoil_bytes(old.read(name), chance) if name == victim else old.read(name))
    return packed.getvalue()


def read_checkpoints(old, new):
    comparison = compare(old, new, lambda *_: None)
    assert "\x1b" not in diff.render(comparison)
    assert diff_json.render(comparison)


@pytest.mark.parametrize("format", [*WRITERS, "json"])
def test_a_spoilt_checkpoint(tmp_path, format):
    good, bad = tmp_path / f"good.{format}", tmp_path / f"bad.{format}"
    state = {
        "fc.w": torch.arange(12.0).view(3, 4).T,
        "fc.b": torch.ones(3),
        "n": torch.arange(2),
        "e": torch.ones(2, 0),
    }
    if format == "json":
        WRITERS["safetensors"](state, tmp_path / "shard")
        good.write_bytes(
            msgspec.json.encode({"metadata": {"note": "x" * 99}, "weight_map": dict.fromkeys(state, "shard")})
        )
    else:
        WRITERS[format](state, good)
    outcomes = Counter()
    for seed in range(150):
        bad.write_bytes(spoil_checkpoint(good.read_bytes(), random.Random(seed)))
        outcomes[outcome(read_checkpoints, good, bad)] += 1
    assert outcomes.keys() == {"read", "refused"}
