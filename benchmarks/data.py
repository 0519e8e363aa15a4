"""The benchmarks' inputs, made on first use and kept in benchmarks/data, or in $AIOMR_BENCH_DATA.

The text is from the GCIDE, WordNet and FOLDOC dictionaries (Debian's dict-gcide, dict-wn and dict-foldoc).
"""

import gzip
import json
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("AIOMR_BENCH_DATA", Path(__file__).parent / "data"))
DICTIONARIES = [Path(f"/usr/share/dictd/{name}.dict.dz") for name in ("gcide", "wn", "foldoc")]


def rounds(total, most=1_000_000):
    return [min(most, int(total) - start) for start in range(0, int(total), most)]


def prose(scale, rng):
    """76 MB of English, repeated above scale 1."""
    if not all(path.exists() for path in DICTIONARIES):
        raise SystemExit("The text comes from three dictionaries: apt-get install dict-gcide dict-wn dict-foldoc")
    text = b"".join(gzip.decompress(path.read_bytes()) for path in DICTIONARIES).decode(errors="replace")
    text = text.replace("\t", " ")
    for size in rounds(len(text) * scale, len(text)):
        yield text[: text.rindex("\n", 0, size) + 1].encode()


def readings(scale, rng):
    """5 million lines of `station;temperature`, from 10,000 stations."""
    for count in rounds(5_000_000 * scale):
        rows = zip(rng.integers(10_000, size=count).tolist(), rng.normal(120, 150, count).astype(int).tolist())
        yield "".join(f"station-{station};{tenths / 10:.1f}\n" for station, tenths in rows).encode()


def records(scale, rng):
    """2 million lines of 100 bytes, as in TeraSort: ten random letters, a tab, and 88 more."""
    for count in rounds(2_000_000 * scale):
        lines = rng.integers(ord("a"), ord("z") + 1, (count, 100), np.uint8)
        lines[:, 10], lines[:, -1] = ord("\t"), ord("\n")
        yield lines.tobytes()


def clicks(scale, rng):
    """A million JSON events of 200,000 users. A fifth come from a few busy ones."""
    for count in rounds(1_000_000 * scale):
        busy, anyone = rng.zipf(1.5, count) % 200_000, rng.integers(200_000, size=count)
        users = np.where(rng.random(count) < 0.2, busy, anyone)
        times, pages = 1_700_000_000 + rng.integers(600_000, size=count), rng.integers(5000, size=count)
        events = ({"user": f"u{u}", "ts": t, "url": f"/page/{p}"} for u, t, p in np.c_[users, times, pages].tolist())
        yield "".join(json.dumps(event) + "\n" for event in events).encode()


MAKERS = {"text.txt": prose, "readings.txt": readings, "records.tsv": records, "clicks.jsonl": clicks}


def made(name, scale=1.0, maker=None):
    """The path of an input. `maker(scale, rng)` yields its bytes, and is needed only for a name not in MAKERS."""
    path = FOLDER / f"scale-{scale:g}" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{name}.{os.getpid()}")
        with partial.open("wb") as file:
            file.writelines((maker or MAKERS[name])(scale, np.random.default_rng(7)))
        partial.rename(path)
    return path
