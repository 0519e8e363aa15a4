"""The codecs: ratio and speed, job times, the readers against their libraries, splitting, sharing and small files.

Cases: codecs, jobs, readers, splitting, sharing, small-files. Run with `python -m benchmarks.compression [CASE...]`.
"""

import io
import lzma
import struct
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import cramjam
import indexed_bzip2
import lz4.frame
from backports import zstd
from isal import igzip, isal_zlib
from lzallright import LZOCompressor

import aiomr
from aiomr import codecs
from aiomr.storage.files import File
from benchmarks import data, harness
from benchmarks.harness import WORKERS, alternate, seconds, table

CODECS = ["lz4", "snappy", "zstd", "zstd:9", "gzip", "gzip:6", "deflate", "lzo", "bzip2", "xz"]
NAP = 0.04  # seconds
SAMPLE = 0.16  # of the text, where every codec has to pack it several times


def words(line):
    for word in line.split():
        yield word, 1


def length(line):
    yield len(line), 1


def keyed(line):
    yield line, None


WORDCOUNT, LENGTHS = aiomr.Job(words, aiomr.Sum()), aiomr.Job(length, aiomr.Sum())
COPY, SORT = aiomr.Job(keyed), aiomr.Job(keyed, aiomr.identity)


def packed(name, scale):
    """The text, compressed."""
    plain = data.made("text.txt", scale)
    if name == "none":
        return plain
    codec = codecs.get(name)
    return data.made(
        f"text-{name.replace(':', '-')}{codec.suffix}", scale, lambda *_: [codec.compress(plain.read_bytes())]
    )


def lines_in(path):
    return [line.decode() for line in path.read_bytes().splitlines()]


def timed(work, expected, summary=lambda found: found):
    """A contender: it times `work`, and then checks what that gave."""

    def run():
        results = []
        taken = seconds(lambda: results.append(work()))
        assert summary(results[0]) == expected, "the outputs differ"
        return taken

    return run


def codec_speeds(scale, repeats):
    text = data.made("text.txt", scale * SAMPLE).read_bytes()
    files = {name: packed(name, scale * SAMPLE) for name in CODECS}
    packers = {
        name: timed(partial(codecs.get(name).compress, text), files[name].stat().st_size, len) for name in CODECS
    }

    def unpack(path):
        size = path.stat().st_size
        return [piece.data for piece in aiomr.text().pieces(aiomr.Span(str(path), size, 0, size))]

    pack_times = alternate(packers, repeats)
    unpack_times = alternate({name: timed(partial(unpack, files[name]), text, b"".join) for name in CODECS}, repeats)
    mb = len(text) / 1e6
    print(f"One core, {mb:.0f} MB of English\n")
    table(
        ["codec", "ratio", "pack MB/s", "unpack MB/s"],
        [
            [
                name,
                len(text) / files[name].stat().st_size,
                f"{mb / pack_times[name]:.0f}",
                f"{mb / unpack_times[name]:.0f}",
            ]
            for name in CODECS
        ],
    )


def jobs(scale, repeats):
    names, plain = ["none", *CODECS], data.made("text.txt", scale * SAMPLE)
    lines = lines_in(plain)
    counts, copies = Counter(word for line in lines for word in line.split()), Counter(lines)

    with aiomr.Pool(workers=WORKERS) as pool, tempfile.TemporaryDirectory() as folder:

        def as_input(name):
            return timed(partial(pool.run_sync, WORDCOUNT, packed(name, scale * SAMPLE)), counts, lambda r: r.to_dict())

        def in_shuffle(name):
            work = partial(pool.run_sync, SORT, plain, shuffle_codec=name)
            return timed(work, copies, lambda result: Counter(line for line, _ in result))

        def as_output(name):
            work = partial(
                pool.run_sync, COPY, plain, output=aiomr.text(out := f"{folder}/out", codec=name), overwrite=True
            )
            expected = Counter(len(line) + 1 for line in lines)  # each has gained a tab
            return timed(work, expected, lambda _: pool.run_sync(LENGTHS, out).to_dict())

        pool.run_sync(SORT, plain)
        times = [alternate({name: role(name) for name in names}, repeats) for role in (as_input, in_shuffle, as_output)]
    print(f"Seconds on {WORKERS} warm workers, {plain.stat().st_size / 1e6:.0f} MB of English\n")
    table(
        ["codec", "input (word count)", "shuffle (sort)", "output (copy)"],
        [[name, *(each[name] for each in times)] for name in names],
    )


def lzop_alone(path):
    """The blocks of a file as we write it: a header of 38 bytes, and one Adler-32 for each block."""
    with open(path, "rb") as file:
        file.seek(38)
        while len(head := file.read(12)) == 12:
            raw_size, size, check = struct.unpack(">III", head)
            block = LZOCompressor.decompress(file.read(size), raw_size) if size < raw_size else file.read(size)
            assert isal_zlib.adler32(block) == check
            yield block


def streamed(opener):
    def pieces(path):
        with opener(str(path)) as file:
            yield from iter(partial(file.read, 1 << 18), b"")

    return pieces


LIBRARIES = {
    "none": ("open", streamed(partial(open, mode="rb"))),
    "gzip": ("isal", streamed(igzip.open)),
    "deflate": ("isal", streamed(lambda path: io.BytesIO(isal_zlib.decompress(Path(path).read_bytes())))),
    "bzip2": ("indexed_bzip2", streamed(partial(indexed_bzip2.open, parallelization=1))),
    "lzo": ("lzallright", lzop_alone),
    "snappy": ("cramjam", streamed(lambda path: io.BytesIO(cramjam.snappy.decompress(Path(path).read_bytes())))),
    "lz4": ("lz4", streamed(lz4.frame.open)),
    "zstd": ("backports.zstd", streamed(zstd.open)),
    "xz": ("lzma", streamed(lzma.open)),
}


def readers(scale, repeats):
    """Both sides make a str of every line. The library's side knows only LF, and has no limit on a line."""

    def ours(path):
        size = path.stat().st_size
        return sum(len(chunk.data) for chunk in aiomr.text().read(aiomr.Span(str(path), size, 0, size)))

    def alone(pieces, path):
        count, rest = 0, b""
        for piece in pieces(path):
            whole, ending, rest = (rest + piece).rpartition(b"\n")
            count += len(whole.decode().split("\n")) if ending else 0
        return count

    expected, rows = len(lines_in(data.made("text.txt", scale * SAMPLE))), []
    for name, (library, pieces) in LIBRARIES.items():
        path = packed(name, scale * SAMPLE)
        contenders = {"ours": partial(ours, path), "alone": partial(alone, pieces, path)}
        times = alternate({who: timed(work, expected) for who, work in contenders.items()}, repeats * 3)
        rows.append([name, library, times["ours"] * 1e3, times["alone"] * 1e3, times["ours"] / times["alone"]])
    print("From a file to lists of lines, in one process\n")
    table(["codec", "library", "aiomr ms", "library alone ms", "ratio"], rows)


def splitting(scale, repeats):
    plain, rows = data.made("text.txt", scale), []
    expected = Counter(map(len, lines_in(plain)))
    codecs.get("lzo").write_index(File(packed("lzo", scale)))
    with aiomr.Pool(workers=1) as one, aiomr.Pool(workers=2) as two:
        for name in ("none", "bzip2", "lzo"):
            runs = {pool: partial(pool.run_sync, LENGTHS, packed(name, scale)) for pool in (one, two)}
            for run in runs.values():
                run()
            times = alternate(
                {pool: timed(run, expected, lambda r: r.to_dict()) for pool, run in runs.items()}, repeats
            )
            rows.append([name, times[one], times[two], times[one] / times[two]])
    print(f"Seconds to count line lengths in one file, {plain.stat().st_size / 1e6:.0f} MB once unpacked\n")
    table(["codec", "one worker", "two workers", "speed-up"], rows)


def sleeping(line):
    time.sleep(NAP)
    yield line, 1


def sharing(scale, repeats):
    """Files that can be unpacked only from their start, against the plain file and against an even share."""
    plain = data.made("text.txt", scale)
    counts = Counter(plain.read_text().split())
    with aiomr.Pool(workers=2) as pool:
        runs = {name: partial(pool.run_sync, WORDCOUNT, packed(name, scale)) for name in ("none", "gzip:6", "zstd")}
        runs["none"]()
        times = alternate({name: timed(run, counts, lambda r: r.to_dict()) for name, run in runs.items()}, repeats)
    print(f"Word count of one file on two warm workers, {plain.stat().st_size / 1e6:.0f} MB once unpacked\n")
    table(["codec", "seconds", "against plain"], [[name, each, each / times["none"]] for name, each in times.items()])

    job, rows = aiomr.Job(sleeping, aiomr.Sum()), []
    with aiomr.Pool(workers=8) as pool, tempfile.TemporaryDirectory() as folder:
        pool.run_sync(LENGTHS, plain)
        for name, sizes in {"one gzip file": [400], "three of uneven size": [280, 100, 20]}.items():
            files = [Path(folder, f"{size}.gz") for size in sizes]
            lines = [[f"line {n} of {size}" for n in range(max(int(size * scale), 1))] for size in sizes]
            for file, own in zip(files, lines):
                file.write_bytes(codecs.get("gzip").compress("\n".join(own).encode()))
            expected = Counter(line for own in lines for line in own)
            run = timed(partial(pool.run_sync, job, files), expected, lambda r: r.to_dict())
            taken, even = alternate({name: run}, repeats)[name], expected.total() * NAP / 8
            rows.append([name, taken, even, taken / even])
    print(f"A mapper that sleeps {NAP * 1000:.0f} ms for each of {expected.total()} lines, on eight warm workers\n")
    table(["input", "seconds", "even share", "against even"], rows)


def small_files(scale, repeats):
    plain, count = data.made("text.txt", scale * SAMPLE), max(int(10_000 * scale), 1)
    lines, expected = plain.read_bytes().splitlines(keepends=True), Counter(map(len, lines_in(plain)))
    with aiomr.Pool(workers=WORKERS) as pool, tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            share = lines[len(lines) * number // count : len(lines) * (number + 1) // count]
            Path(folder, f"{number:05}.txt").write_bytes(b"".join(share))
        pool.run_sync(LENGTHS, plain)
        runs = {"one file": plain, f"{count:,} files": folder}
        times = alternate(
            {
                name: timed(partial(pool.run_sync, LENGTHS, path), expected, lambda r: r.to_dict())
                for name, path in runs.items()
            },
            repeats,
        )
    print(f"Counting line lengths in {plain.stat().st_size / 1e6:.0f} MB\n")
    table(["input", "seconds"], times.items())


CASES = {
    "codecs": codec_speeds,
    "jobs": jobs,
    "readers": readers,
    "splitting": splitting,
    "sharing": sharing,
    "small-files": small_files,
}

if __name__ == "__main__":
    arguments = harness.arguments(__doc__)
    for case in arguments.only or CASES:
        CASES[case](arguments.scale, arguments.repeats)
