"""JSON Lines. The standard library's `json` defines every value; quicker parsers are used only where they agree."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, starmap
from json.encoder import encode_basestring
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from aiomr.columns import arrays, batches, objects, quick_json, schemas
from aiomr.columns.arrays import FLOAT, INT, TEXT, Column
from aiomr.errors import InputError, OutputError, brief
from aiomr.formats.base import Chunk, Form, Pairs, PathArgument, Span
from aiomr.formats.lines.fields import column_text, to_json
from aiomr.formats.lines.format import StreamFormat, StreamOptions
from aiomr.formats.records import as_column, is_pair
from aiomr.formats.tables import rows
from aiomr.formats.tables.layout import ENTRIES, Layout, Rows, merged_dicts, named_columns
from aiomr.formats.tables.partitioning import TableFormat, partition_columns
from aiomr.halving import in_halves
from aiomr.storage.files import File

_SAMPLE_LINES = 1000
_WHITESPACE = b" \t"


class jsonl(StreamFormat, TableFormat):
    """JSON Lines files, as a source or as an output.

    As a source, each record is what `json.loads` gives for a line, and blank lines are skipped. A batch mapper gets
    the columns and types that are found in the file's first 1000 lines. As an output, each pair is an object, by
    default with the entries `key` and `value`.

    Args:
        paths: Files, folders or globs to read, or the one folder to write.
        columns: For a source, the entries to read. For an output, a name for each field of the key and the value,
            with tuples spread. None leaves a field out, and "*" stands for the entries of a dict.
            Of records that are rows already, it picks and orders the columns.
        partition_by: For an output, the columns whose values name `column=value` folders, as in Hive. They are left
            out of the files.
        types: The types of some columns, Python's or Arrow's, such as `{"ms": float}`. Only batches use them,
            and the columns of `name=value` folders.
        encoding: Any of Python's text encodings. The default is "utf-8", and it is never guessed.
        errors: What to do with text that does not decode or encode, as for `open`. By default it is an error.
        codec: For an output, its compression, such as "gzip". For a source, it overrides the files' extensions,
            and "none" reads a file as it is.
        level: The codec's compression level, for an output.
        max_record_size: The longest line that may be read. The default is "64MB".
        storage_options: For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Example:
        job = aiomr.Job(lambda event: [(event["user"], event["ms"])], aiomr.Sum())
        aiomr.run_sync(job, aiomr.jsonl("events/*.jsonl"), output=aiomr.jsonl("totals", columns=["user", "ms"]))
    """

    extension = ".jsonl"

    def __init__(
        self,
        *paths: PathArgument,
        columns: Iterable[str | None] | None = None,
        partition_by: str | Iterable[str] | None = None,
        types: rows.ColumnTypes | None = None,
        **options: Unpack[StreamOptions],
    ) -> None:
        super().__init__(*paths, **options)
        self.columns, self.types = rows.column_names(columns), rows.arrow_types(types)
        self._note_types(types)
        self.partition_by = partition_columns(partition_by, self.columns)

    def read(self, span: Span) -> Iterator[Chunk]:
        folders = self.folder_columns(span, self.columns)
        records = self.objects if folders or self.columns else self._values
        convert = _BatchParser(self, self._fields(span)).parse if span.form == "batch" else records
        lines = b""

        def parse(data: bytes) -> Any:
            nonlocal lines
            return convert(lines := data)

        for chunk in folders.added_to(self.lines(span).chunks(parse)):
            if len(chunk.data):
                yield _with_blank_lines(chunk, lines)

    def head_lines(self, form: Form) -> int:
        is_declared = self.columns is not None and set(self.columns) <= self.types.keys()
        return _SAMPLE_LINES if form == "batch" and not is_declared else 0

    def _values(self, data: bytes) -> list[Any]:
        """Parse the lines that are not blank."""
        lines = self.decode(data).split("\n")
        lines.pop()
        try:
            return list(map(quick_json.decode, lines))
        except quick_json.REFUSALS:  # perhaps only of a blank line
            return [_loads(line) for line in lines if line.strip(" \t")]

    def objects(self, data: bytes) -> list[dict[str, Any]]:
        """Parse lines that must each be an object, and keep the entries in `columns`."""
        records = self._values(data)
        if not set(map(type, records)) <= {dict}:
            raise ValueError("the line is not a JSON object, so it has no columns")
        if self.columns is None:
            return records
        return rows.to_dicts(self.columns, ([record.get(name) for record in records] for name in self.columns))

    def _fields(self, span: Span) -> list[pa.Field]:
        """Infer a batch's columns from the start of the file, so that they do not depend on where it is split."""
        sample: list[bytes] = []
        size = 0
        for block in self.lines(span.for_head()).blocks():
            for line in block.data.split(b"\n", _SAMPLE_LINES)[:-1]:
                if line.strip(_WHITESPACE) and len(sample) < _SAMPLE_LINES and size < self.max_record_size // 8:
                    sample.append(line + b"\n")
                    size += len(line)
            if len(sample) == _SAMPLE_LINES or size >= self.max_record_size // 8:
                break
        found = {field.name: field.type for field in self._infer(sample)} | self.types
        return [pa.field(name, found.get(name, pa.null())) for name in self.columns or found]

    def _infer(self, lines: list[bytes]) -> list[pa.Field]:
        """Return fields that hold these lines. One that is bad, or clashes with earlier ones, is reported when read."""
        fields: list[pa.Field] = []

        def widened(indices: range) -> list[pa.Field]:
            records = self.objects(b"".join(lines[indices.start : indices.stop]))
            for record in records if self.types else ():  # a value whose type is given must not cause a clash
                record.update(dict.fromkeys(self.types.keys() & record.keys()))
            return schemas.common_fields(fields, _as_struct(records).type)

        for found in in_halves(range(len(lines)), widened, lambda *_: None, ValueError):
            fields = found
        return fields

    @property
    def _layout(self) -> Layout:
        return Layout(self.columns, self.takes_records)

    def write(self, path: File, pairs: Pairs) -> None:
        if first := next(pairs, None):  # pyarrow and Polars refuse an empty file
            self.write_part(path, starmap(self._lines, chain([first], pairs)))

    def _encode(self, rows: Rows) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([_row_texts(rows).view(arrays.BYTES)], ["json"])

    def _write_encoded(self, path: File, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self.write_part(path, (_as_lines(batch["json"]) for batch in batches))

    def _lines(self, keys: Column | None, values: Column) -> Any:
        if keys is None and not self.columns:
            texts = _record_texts(as_column(keys, values))
        else:
            texts = _row_texts(self._layout.rows(keys, values))
        return _as_lines(texts)


def _loads(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        hint = ". JSON Lines has one whole value on each line" * (
            error.pos >= len(line.rstrip()) or error.msg == "Extra data"
        )
        if line.lstrip().startswith(("#", "//", "```")):
            hint = ". JSON has no comments or fences. Remove the line, or pass over it with skip_bad_records="
        if "\0" in line:
            hint = ". If the file is in UTF-16, pass encoding='utf-16-le' or 'utf-16-be'"
        raise ValueError(f"the line is not JSON ({error.msg}: column {error.colno}){hint}") from None
    except RecursionError:
        raise ValueError("the line's JSON is nested too deeply") from None


def _with_blank_lines(chunk: Chunk, lines: bytes) -> Chunk:
    """Correct a chunk's places and positions, which count lines, for the blank lines that gave no record."""

    def filled() -> list[int]:
        return [index for index, line in enumerate(lines.split(b"\n")) if line.strip(_WHITESPACE)]

    def positions(of_lines: Callable[[], Any]) -> list[int]:
        return list(map(of_lines().__getitem__, filled()))

    place = chunk.place
    return Chunk(
        chunk.data,
        chunk.end,
        lambda index: place(filled()[index]),
        chunk.positions and partial(positions, chunk.positions),
    )


def _as_struct(records: list[dict[str, Any]]) -> pa.Array:
    try:
        array = schemas.from_objects(records) if records else pa.nulls(0, pa.struct([]))
    except RecursionError:
        raise ValueError("the line's JSON is nested too deeply") from None
    if not isinstance(array, pa.StructArray):
        raise InputError("the objects have too many different names to be a table. Pick some with columns=")
    return array


class _BatchParser:
    """Parses lines into batches of one schema."""

    def __init__(self, source: jsonl, fields: list[pa.Field]) -> None:
        self._source, self._schema = source, pa.schema(fields)
        self._inferred = [field for field in fields if field.name not in source.types]
        self._options = pyarrow.json.ParseOptions(
            explicit_schema=self._schema, unexpected_field_behavior="ignore" if source.columns else "error"
        )
        self._is_quick = bool(fields) and _arrow_parses(pa.struct(fields))

    def parse(self, data: bytes) -> pa.RecordBatch:
        batch = self._by_arrow(self._source.to_utf8(data)) if self._is_quick else None
        return self._by_python(data) if batch is None else batch

    def _by_arrow(self, data: bytes) -> pa.RecordBatch | None:
        """Parse with Arrow, or return None if its answer might differ from Python's.

        Arrow does not insist on one value for each line, and it rounds a huge int to a float.
        """
        text = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(text == ord("\n"))
        if (text[ends - 1] != ord("}")).any() or (text[ends[:-1] + 1] != ord("{")).any() or text[0] != ord("{"):
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                self._options,
            )
        except pa.ArrowException:
            return None
        if len(table) != len(ends) or table.schema != self._schema:
            return None
        (batch,) = table.combine_chunks().to_batches()
        return None if any(map(_may_be_rounded, batch.columns)) else batch

    def _by_python(self, data: bytes) -> pa.RecordBatch:
        records = self._source.objects(data)
        try:
            array = _as_struct(records)
            found = [field for field in array.type if field.name not in self._source.types]
            for field, known in zip(schemas.common_fields(self._inferred, found), [*self._inferred, None]):
                if known is None or field != known:
                    was = f"was {known.type}" if known else "was not"
                    raise schemas.Mismatch(f"{brief(field.name)} is {field.type} here, but {was} in the first lines")
            array = schemas.conform(array, pa.struct(self._schema))
        except schemas.Mismatch as error:
            raise ValueError(
                f"the line does not fit the batch's columns: {error}. Give the column's type with types=, "
                "leave it out with columns=, or use a per-record mapper"
            ) from None
        return pa.RecordBatch.from_struct_array(array)


def _arrow_parses(kind: pa.DataType) -> bool:
    """Whether Arrow's parser can be trusted with a type. It accepts dates and decimals that Python would not."""
    if pa.types.is_struct(kind):
        return all(_arrow_parses(field.type) for field in kind)
    if pa.types.is_list(kind):  # before pyarrow 25, it miscounts the items of a list of nulls
        return kind.value_type != pa.null() and _arrow_parses(kind.value_type)
    return kind in (TEXT, INT, FLOAT, pa.bool_(), pa.null())


def _may_be_rounded(array: pa.Array) -> bool:
    if isinstance(array, pa.StructArray):
        return any(map(_may_be_rounded, array.flatten()))
    if isinstance(array, pa.ListArray):
        return _may_be_rounded(array.values)
    return array.type == FLOAT and bool((np.abs(arrays.to_numpy(pc.drop_null(array))) >= 2**53).any())


def _as_lines(texts: Column) -> Any:
    return arrays.spans(arrays.join(texts, b"\n"))[1]


def _row_texts(block: Rows) -> Column:
    """Return a JSON object for each row. An entry that a dict lacks is left out."""
    if not isinstance(block, pa.RecordBatch) and any(isinstance(field, list) for _, field in block):
        parts = [
            field
            if isinstance(field, list)
            else objects.to_list(field if name == ENTRIES else objects.dicts([field], [name]))
            for name, field in block
        ]
        return arrays.from_bytes(list(map(_dumps, parts[0] if len(parts) == 1 else map(merged_dicts, zip(*parts)))))
    pieces: list[Any] = []
    for name, column in named_columns(block).items():
        pieces += [(b", " if pieces else b"{") + _dumps(name) + b": ", _json_text(column)]
    return arrays.join(*pieces, b"}")


def _record_texts(column: Column) -> Column:
    """Return the JSON of each record. A pair or a namedtuple is an object, as it is a row in other formats."""
    cls = objects.class_of(column)
    if isinstance(column, pa.UnionArray):
        return objects.map_variants(lambda part: _record_texts(part).view(arrays.BYTES), column)
    if cls and (cls is not tuple or column.type.num_fields == 2):
        return _row_texts(Layout(None).rows(None, column))
    if column.type != arrays.PICKLED:
        return _json_text(column)
    return arrays.from_bytes([_dumps(_with_names(record)) for record in objects.to_list(column)])


def _with_names(record: Any) -> Any:
    if not isinstance(record, tuple):
        return record
    names = ("key", "value") if is_pair(record) else getattr(record, "_fields", None)
    return dict(zip(names, record)) if names else record


def _dumps(value: Any) -> bytes:
    try:
        return to_json(value).encode(errors="backslashreplace")  # this gives JSON's own escape for a lone surrogate
    except (TypeError, ValueError, RecursionError) as error:
        raise OutputError(f"{brief(value)} cannot be written as JSON ({error}). Convert it in the reducer") from None


def _json_text(column: Column) -> Column:
    """Return the JSON of each row, with no Python call for each row where the column's type allows."""
    if column.type == INT or (column.type == FLOAT and np.isfinite(arrays.to_numpy(column)).all()):
        return column_text(column)
    if column.type == TEXT and batches.is_utf8(column):
        data = arrays.spans(column)[1]
        if not ((data < ord(" ")) | (data == ord('"')) | (data == ord("\\"))).any():
            return arrays.join(b'"', column, b'"')
        return objects.from_scalars(list(map(encode_basestring, column.to_pylist())), str)
    cls = objects.class_of(column)
    if cls in (tuple, dict):
        labels = [_dumps(field.name[1:]) + b": " if cls is dict else b"" for field in column.type]
        entries = [arrays.join(label, _json_text(field)) for label, field in zip(labels, objects.fields(column))]
        opening, closing = (b"{", b"}") if cls is dict else (b"[", b"]")
        return arrays.join(opening, arrays.join(*entries, separator=b", "), closing)
    return arrays.from_bytes(list(map(_dumps, objects.to_list(column))))
