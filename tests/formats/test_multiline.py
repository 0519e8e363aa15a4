"""Text records of several lines."""

import random
import re
from codecs import BOM_UTF8

import pytest
from support.format_helpers import batches_of, chunks_in_spans, read_in_spans
from support.helpers import records_of

import aiomr
from aiomr import codecs
from aiomr.formats.lines import pieces


def delimited(text, delimiter):
    """Each record, with the number of its first line."""
    is_exact = "\r" in delimiter
    text = text if is_exact else re.sub("\r\n?", "\n", text)
    *records, last = text.split(delimiter)
    records += filter(None, [last if is_exact else last.removesuffix("\n")])
    offset = 0
    for record in records:
        yield record, len(re.findall("\r\n?|\n", text[:offset])) + 1
        offset += len(record + delimiter)


def started(text, pattern):
    found = []
    for number, line in enumerate(text.encode().splitlines(), 1):
        if number == 1 or re.match(pattern, line.decode()):
            found.append((line.decode(), number))
        else:
            found[-1] = (f"{found[-1][0]}\n{line.decode()}", found[-1][1])
    return found


class Blocks(codecs.Codec):
    """Splits like bzip2, but into blocks of three bytes."""

    name, suffix = "blocks", ".blocks"

    def splittable(self, path):
        return True

    def blocks(self, path, start):
        with path.open() as file:
            data = file.read()
        return (codecs.Block(data[at : at + 3], at, at + 3) for at in range(start + -start % 3, len(data), 3))


@pytest.mark.parametrize("seed", range(120))
def test_every_record_comes_once_with_its_line_at_any_split_size(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(["a", "a", "b", "é", "\n", "\n", *rng.choice([[], ["\r\n", "\r"]])], k=seed % 50 + 1))
    if seed % 3:
        options = {"delimiter": rng.choice(["\n\n", "\n\n", "\n", "a", "aa", "aba", "a\na", "\r\n", "é", "\n\n\n"])}
        expected = list(delimited(text, options["delimiter"]))
    else:
        options = {"record_start": rng.choice(["a", "é|b", "$", r"\S", "never"])}
        expected = started(text, options["record_start"])
    encoding = rng.choice(["utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-8-sig", "utf-16", "cp1252", "gb18030"])
    codec, data = rng.choice([None, None, None, Blocks(), "gzip"]), text.encode(encoding)
    (path := tmp_path / "in").write_bytes(codecs.get(codec).compress(data) if codec == "gzip" else data)
    monkeypatch.setattr(pieces, "_READ_BYTES", dict.fromkeys(["records", "batch"], rng.choice([1, 3, 8, 99, 99])))
    monkeypatch.setattr(pieces, "_TAIL_BYTES", rng.randrange(1, 4))
    source, records = aiomr.text(path, encoding=encoding, codec=codec, **options), [each for each, _ in expected]

    for size in (1, 2, 3, 7, 1000):
        found = [(each, c.place(at)) for c in chunks_in_spans(source, size) for at, each in enumerate(c.data)]
        assert found == [(record, f"line {line}") for record, line in expected]
    assert read_in_spans(source, 5, "batch") == records
    done = 0
    for chunk in chunks_in_spans(source):
        positions = chunk.positions() if chunk.positions else []
        for position in set(positions) - set(positions[:1]):
            rest = source.read(aiomr.Span(str(path), len(data), position, len(data)))
            assert [record for each in rest for record in each.data] == records[done + positions.index(position) :]
        done += len(chunk.data)


@pytest.mark.parametrize("options", [{"delimiter": "\n\n"}, {"record_start": "#"}])
def test_a_long_record_is_refused_before_its_end_is_read(tmp_path, options):
    data = codecs.get("gzip").compress(b"#a\n\n#b\n" + b"more\n" * 10**6)
    (path := tmp_path / "in.gz").write_bytes(data[:-20])  # reading to the end would find this damage instead
    with pytest.raises(aiomr.InputError, match=r"record on line 3 is longer than .* max_record_size="):
        read_in_spans(aiomr.text(path, max_record_size=1000, **options))


def test_jobs_get_records_and_batches_and_skip_whole_records(pool, tmp_path):
    (path := tmp_path / "in").write_bytes(BOM_UTF8 + b"top\r\n#a\r\n b\r\n#c\r\n \xff\r\n#d")
    source = aiomr.text(path, record_start=re.compile("#"))
    with pytest.raises(aiomr.TaskFailed, match="line 4"):
        records_of(pool, source, split_size=9)
    for read in (records_of, batches_of):
        assert read(pool, source, split_size=9, skip_bad_records=1) == ["top", "#a\n b", "#d"]


def test_a_delimiter_is_not_found_inside_a_character(tmp_path):
    (path := tmp_path / "in").write_bytes("ポ|a".encode("shift_jis"))
    assert read_in_spans(aiomr.text(path, delimiter="|", encoding="shift_jis"), 1) == ["ポ", "a"]


@pytest.mark.parametrize(
    "options",
    [{"delimiter": ""}, {"record_start": "("}, {"record_start": b"a"}, {"delimiter": ";", "whole_files": True}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(aiomr.UsageError, match=next(iter(options))):
        aiomr.text("in", **options)
