"""Reading and writing a format in this process, so that a test can afford thousands of splits."""

import json
from contextlib import suppress
from pathlib import Path

import aiomr
from aiomr.columns.collect import PairCollector
from aiomr.columns.keys import Use
from aiomr.storage.files import File
from support.helpers import ROOT

GOLDEN = ROOT / "tests" / "data" / "formats"
BATCHES = aiomr.Job(aiomr.batched(lambda batch: (batch.to_pylist(), None)))


def golden(name):
    return [entry for entry in json.loads((GOLDEN / "manifest.json").read_text()) if entry["format"] == name]


def chunks_in_spans(source, size=10**9, form="records", **options):
    for file in source.files():
        step = size if file.divisible else 10**12
        for start in range(0, file.width, step):
            yield from source.read(
                aiomr.Span(
                    file.path, file.size, start, min(start + step, file.size), form, detail=file.detail, **options
                )
            )


def read_in_spans(source, size=10**9, form="records", **options):
    """Every record, from spans of `size` bytes that tile each file."""
    chunks = chunks_in_spans(source, size, form, **options)
    return [record for chunk in chunks for record in (chunk.data.to_pylist() if form == "batch" else chunk.data)]


def batches_of(pool, source, **options):
    """The records that a batch mapper is given, in order."""
    return [record for record, _ in pool.run_sync(BATCHES, source, **options)]


def write(output, pairs):
    """Write one part at the format's path, and give the format back as a source."""
    output.write(File(output.paths[0]), PairCollector("test", Use.VALUE).pairs(pairs))
    return output


def cuts_that_pass(source):
    """Cut the file at every length, and give the records of those that can still be read."""
    path, passed = Path(source.paths[0]), []
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with suppress(aiomr.InputError):
            passed.append(read_in_spans(source, 50))
    return passed
