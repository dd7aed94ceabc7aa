"""A damaged run file is refused, or else read exactly as it was written."""

import contextlib
import json
import sqlite3

import numpy as np
import pytest
from paths import OLD_RUN_FILES

import gradwhy
from gradwhy import store
from gradwhy.errors import InputError
from gradwhy.evidence import Evidence
from gradwhy.store.buffer import Changes, Copy, Figures

RELEASED = OLD_RUN_FILES / "released.gradwhy"
PAGE = 4096


def test_a_file_of_format_1_opens_whole():
    """Commit 8832e1e wrote it, and read released.json from it. Never make either again."""
    before = RELEASED.read_bytes()
    assert store.Reader(RELEASED).version == 1
    run = gradwhy.load(RELEASED)
    (finding,) = run.report.findings
    assert (run.report.steps, finding.code, finding.site.line) == (12, "graph-cut", 8)
    assert 'codes = net["body"](x).detach()' in str(run.report)
    history = {
        name: {
            "figures": {key: series.tolist() for key, series in track.figures.items()},
            "steps": track.steps.tolist() if track.kept else [],
            "values": track.values.tolist() if track.kept else [],
        }
        for name, track in run.history.items()
    }
    assert history["net.head.weight"]["steps"] == [0, 4, 8, 12]
    np.testing.assert_equal(history, json.loads(RELEASED.with_suffix(".json").read_text()))
    assert RELEASED.read_bytes() == before


def figures(*steps):
    return {step: Figures(np.array([1]), np.full((1, 5), step / 7)) for step in steps}


def copies(*steps, size=2):
    return [(1, step, Copy("float32", np.full(size, step / 7, np.float32))) for step in steps]


def write(path, process, *writes):
    with contextlib.closing(store.Writer(path, "run", process, {"ignore": ["frozen"]})) as writer:
        for arguments in writes:
            writer.write(store.encode(Evidence(steps=process)), *arguments)


def contents(path):
    reader = store.Reader(path)
    found = [reader.run, reader.settings, reader.processes]
    for process in reader.processes:
        buffer = reader.buffer(process)
        steps = buffer.kept_steps(1)
        found.append({step: (a.tobytes(), b.tobytes()) for step, (a, b) in buffer.figures().items()})
        found += [steps, [(copy.dtype, copy.bits.shape, copy.bits.tobytes()) for copy in buffer.copies(1, steps)]]
    return found


def refusals(path, bits):
    original, true, refused = path.read_bytes(), contents(path), 0
    for index, bit in bits:
        flipped = bytearray(original)
        flipped[index] ^= 1 << bit
        path.write_bytes(flipped)
        try:
            assert contents(path) == true, f"bit {bit} of byte {index} was believed"
        except InputError as error:
            assert str(error).isprintable() and str(path) in str(error)
            refused += 1
    return refused


@pytest.mark.slow
@pytest.mark.parametrize("bit", range(8))
def test_no_flipped_bit_is_believed(tmp_path, bit):
    path = tmp_path / "run"
    for process in (5, 6):
        write(path, process, (figures(1, 2), Changes(copies(0, 1, 2), [])))
    data = path.read_bytes()
    used = [index for index in range(len(data)) if any(data[max(index - 1, 0) : index + 2])]
    bits = [(index, bit) for index in used]
    assert refusals(path, bits) > len(bits) / 2


def test_a_page_that_loses_its_last_row_is_noticed(tmp_path):
    path = tmp_path / "run"
    for process in (5, 6, 7):
        write(path, process, (figures(*range(301)), Changes(copies(*range(301)), [])))
    counts_of_cells = [(start + 4, 0) for start in range(2 * PAGE, path.stat().st_size, PAGE)]
    assert refusals(path, counts_of_cells) > len(counts_of_cells) / 2


@pytest.mark.parametrize("table", ["evidence", "figures", "copies"])
def test_a_lost_row_is_named(tmp_path, table):
    write(tmp_path / "run", 5, (figures(1, 2), Changes(copies(0, 1), [])))
    with contextlib.closing(sqlite3.connect(tmp_path / "run")) as database, database:
        database.execute(f"DELETE FROM {table} WHERE rowid = (SELECT max(rowid) FROM {table})")
    with pytest.raises(InputError, match=f"damaged: its table `{table}`"):
        contents(tmp_path / "run")


def test_rows_that_are_dropped_or_written_again_are_no_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 8)
    path, changes = tmp_path / "run", Changes(copies(2, 3, size=5), [(1, 1), (1, 9)])
    write(path, 5, (figures(1, 2), Changes(copies(0, 1, 2, size=9), [])), (figures(1, 3), changes))
    write(path, 5, (figures(1, 4), changes))  # a watch that is started again
    *_, stored_figures, steps, stored_copies = contents(path)
    assert (sorted(stored_figures), steps) == ([1, 4], [0, 2, 3])
    assert [shape for _, shape, _ in stored_copies] == [(9,), (5,), (5,)]
