"""The run file format."""

import pytest

from aiomr.columns import objects
from aiomr.columns.collect import to_column
from aiomr.errors import CorruptRun
from aiomr.shuffle.runs import Run, RunWriter
from aiomr.worker.shuffling import to_block

VALUES = ["text " * 9, None, (1.5, b"x"), {"set"}]


def read_all(path):
    return [value for block in Run.open(str(path)).blocks() for value in objects.to_list(block.values)]


@pytest.fixture(params=["none", "zstd"])
def run(request, tmp_path):
    with RunWriter(str(tmp_path / "run"), request.param) as writer:
        for partition in range(2):
            writer.write(to_block(to_column([1, 2, 3, 4]), to_column(VALUES)), partition)
    assert read_all(tmp_path / "run") == VALUES * 2
    return tmp_path / "run"


def test_a_run_cut_anywhere_is_refused(run):
    whole = run.read_bytes()
    for size in range(len(whole)):
        run.write_bytes(whole[:size])
        with pytest.raises(CorruptRun):
            read_all(run)


def test_a_run_with_any_byte_damaged_is_refused(run):
    whole = run.read_bytes()
    for at in range(len(whole)):
        run.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with pytest.raises(CorruptRun):
            read_all(run)
