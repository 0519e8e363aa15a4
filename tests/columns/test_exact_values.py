"""Every Arrow, NumPy and pandas type, in every role, arrives exactly or is refused by name."""

import copy
import enum
import json
import pickle
import typing
import uuid
from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import fastavro
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import ENV, listed, pairs, records_of, run_script

import aiomr
from aiomr import Job, Max, Mean, Median, Min, Sum, Top, items
from aiomr.columns import foreign, times
from aiomr.columns.times import Scale

TICK = 1_700_000_000_123_456_789
OSLO = ZoneInfo("Europe/Oslo")
MONTH = pd.Period("2020-01")
BAND = pd.Interval(0, 5)
Point = namedtuple("Point", "x y")


def clock(count):
    return times.build(Scale.CLOCK, count)


def arrow(values, kind):
    """An array with a null at its end, and the objects that it should give."""
    return pa.array([*values, None], kind), [*values, None]


def counted(counts, kind, make):
    return pa.array([*counts, None], kind), [*map(make, counts), None]


# Each is a column and its objects, which can all be keys.
KEY_COLUMNS = {
    "int8": arrow([-128, 127], pa.int8()),
    "uint64": arrow([1, 2**64 - 1], pa.uint64()),
    "float16": (pa.array(np.array([0.5, 2048], "f2")), [0.5, 2048.0]),
    "float32": arrow([0.5, 2.0**100], pa.float32()),
    "string_view": arrow(["a", "b" * 20], pa.string_view()),
    "binary_view": arrow([b"a", b"b" * 20], pa.binary_view()),
    "large_binary": arrow([b"a", b"\0"], pa.large_binary()),
    "decimal128": arrow([Decimal("1.50"), Decimal("9" * 36 + ".00")], pa.decimal128(38, 2)),
    "decimal256": arrow([Decimal("1.50"), Decimal("9" * 70 + ".00")], pa.decimal256(76, 2)),
    "date32": arrow([date.min, date.max], pa.date32()),
    "date64": arrow([date.min, date.max], pa.date64()),
    "timestamp[s]": arrow([datetime.min, datetime(9999, 1, 1)], pa.timestamp("s")),
    "timestamp[us]": arrow([datetime.min, datetime.max], pa.timestamp("us")),
    "timestamp[ns]": counted([-1, TICK, TICK + 1], pa.timestamp("ns"), pd.Timestamp),
    "zoned[ns]": counted([TICK, TICK + 1], pa.timestamp("ns", "Europe/Oslo"), lambda n: pd.Timestamp(n, tz=OSLO)),
    "duration[s]": arrow([timedelta(-1), timedelta(10**6)], pa.duration("s")),
    "duration[ns]": counted([-1, 1, TICK], pa.duration("ns"), pd.Timedelta),
    "time32": arrow([time(1), time(23, 59, 59)], pa.time32("s")),
    "time64[ns]": counted([1, 2, 1000], pa.time64("ns"), clock),
    "dictionary": (pa.array([1, None, 2], pa.time64("ns")).dictionary_encode(), [clock(1), None, clock(2)]),
    "dictionary of views": (
        pa.DictionaryArray.from_arrays([1, None, 0], pa.array(["a", "b"], pa.string_view())),
        ["b", None, "a"],
    ),
    "run ends": (pa.RunEndEncodedArray.from_arrays([1, 2], pa.array([1, None], pa.time64("ns"))), [clock(1), None]),
    "chunked": (pa.chunked_array([[1], [], [2**63]], pa.uint64()), [1, 2**63]),
}
if hasattr(pa, "uuid"):  # new in pyarrow 18
    KEY_COLUMNS["uuid"] = pa.array([uuid.UUID(int=7).bytes], pa.uuid()), [uuid.UUID(int=7)]
OTHER_COLUMNS = {
    "list": (pa.array([[1, None], None], pa.list_(pa.time64("ns"))), [[clock(1), None], None]),
    "fixed list": (pa.array([[TICK]], pa.list_(pa.timestamp("ns"), 1)), [[pd.Timestamp(TICK)]]),
    "list view": (pa.array([[1], []], pa.list_view(pa.time64("ns"))), [[clock(1)], []]),
    "struct": (pa.array([{"t": 1}, None], pa.struct([("t", pa.time64("ns"))])), [{"t": clock(1)}, None]),
    "map": (pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.time64("ns"))), [[("a", clock(1))], None]),
    "union": (
        pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 1], pa.time64("ns")), pa.array("ab")]),
        [clock(1), "b"],
    ),
    "calendar": (pa.array([(1, 2, 3)], pa.month_day_nano_interval()), [foreign.MonthDayNano(1, 2, 3)]),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 1), int)), [[[1], [1]]]),
    "period": (pa.array(pd.Series([MONTH, None])), [MONTH, None]),
    "interval": (pa.array(pd.Series([BAND])), [BAND]),
}
NOT_ARROW = {
    "M8[ns]": (np.array([TICK, "NaT"], "M8[ns]"), [pd.Timestamp(TICK), None]),
    "M8[M]": (np.array(["2020-02", "NaT"], "M8[M]"), [date(2020, 2, 1), None]),
    "M8[h]": (np.array([1], ">M8[h]"), [datetime(1970, 1, 1, 1)]),
    "M8[us]": (np.array([1, "NaT"], "M8[us]"), [datetime(1970, 1, 1, 0, 0, 0, 1), None]),
    "far M8[D]": (np.array([2**40], "M8[D]"), [np.datetime64(2**40, "D")]),
    "m8[Y]": (np.array([1], "m8[Y]"), [np.timedelta64(1, "Y")]),
    "m8[10ns]": (np.array([100], "m8[10ns]"), [timedelta(microseconds=1)]),
    "longdouble": (np.array([1, 3], "g") / 3, [np.longdouble(1) / 3, 1.0]),
    "masked": (np.ma.array([1, 2], "m8[ns]", mask=[0, 1]), [times.build(Scale.DURATION, 1), None]),
    "structured": (np.array([(1, TICK)], "i1, M8[ns]"), [(1, times.build(Scale.NAIVE, TICK))]),
    "pandas Int64": (pd.Series([2**62 + 1, None], dtype="Int64"), [2**62 + 1, None]),
    "pandas zoned": (pd.Series([pd.Timestamp(TICK, tz=OSLO), pd.NaT]), [pd.Timestamp(TICK, tz=OSLO), None]),
    "pandas index": (pd.DatetimeIndex([TICK]), [pd.Timestamp(TICK)]),
    "pandas categories": (pd.Categorical([1, "a", None]), [1, "a", None]),
    "pandas sparse": (pd.Series([0, 2], dtype="Sparse[int]"), [0, 2]),
    "polars Int128": (pl.Series([2**100], dtype=pl.Int128), [2**100]),
    "namedtuple": (Point(np.array([1]), ["a"]), [Point(1, "a")]),
}
OTHER_NOT_ARROW = {
    "pandas periods": (pd.Series([MONTH]), [MONTH]),
    "pandas bins": (pd.cut(pd.Series([1]), [0, 5]), [BAND]),
    "pandas frame": (pd.DataFrame({"a": [1, 2], "b": [MONTH, MONTH]}), [{"a": 1, "b": MONTH}, {"a": 2, "b": MONTH}]),
    "polars frame": (pl.DataFrame({"a": [1, None]}), [{"a": 1}, {"a": None}]),
}


def each_of(*tables):
    cases = {name: case for table in tables for name, case in table.items()}
    return pytest.mark.parametrize(("column", "objects"), cases.values(), ids=list(cases))


def batch_job(keys, values, reducer=None):
    return Job(aiomr.batched(lambda _: (keys, values)), reducer)


def values_in(result):
    return [value for _, value in result]


def reduced(pool, aggregator, values, split_size=2):
    job = Job(lambda value: [(0, value)], aggregator)
    return pool.run_sync(job, items(values), split_size=split_size, partitions=1, max_attempts=1).to_dict()[0]


@each_of(KEY_COLUMNS, OTHER_COLUMNS, NOT_ARROW, OTHER_NOT_ARROW)
def test_a_batch_mappers_values(pool, column, objects):
    assert repr(values_in(pool.run_sync(batch_job(0, column), items([0])))) == repr(objects)


@each_of(KEY_COLUMNS, NOT_ARROW)
def test_a_batch_mappers_keys_group_with_those_of_a_plain_mapper(pool, column, objects):
    job = Job({"batch": batch_job(column, 1).mapper, "plain": lambda key: [(key, 1)]}, Sum())

    found = pool.run_sync(job, {"batch": items([0]), "plain": items(objects)}, partitions=2)

    assert sorted(map(repr, found)) == sorted(repr((key, 2)) for key in objects)


def test_a_batch_mappers_polars_objects(pool):
    job = Job(aiomr.batched(lambda _: (pl.Series([(1, 2)], dtype=pl.Object), 1)), Sum())

    assert pool.run_sync(job, items([0])).to_dict() == {(1, 2): 1}


@each_of(KEY_COLUMNS, OTHER_COLUMNS)
def test_a_frames_records(pool, column, objects):
    assert repr(records_of(pool, pa.table({"x": column}))) == repr([{"x": each} for each in objects])


@pytest.mark.parametrize("value", [MONTH, BAND, pd.Timestamp(TICK, tz=OSLO), "a", (1, 2)], ids=repr)
def test_a_frames_categories_keep_their_type(pool, value):
    frame = pd.DataFrame({"x": pd.Categorical.from_codes([0, -1], pd.Index([value], tupleize_cols=False))})

    assert repr(records_of(pool, frame)) == repr([{"x": value}, {"x": None}])


@each_of(KEY_COLUMNS)
def test_ranks_and_extremes(pool, column, objects):
    present = [each for each in objects if each is not None]

    found = pool.run_sync(Job(lambda value: [(0, value)], listed, sort_values=aiomr.desc), items(present))

    assert values_in(found) == [sorted(present, reverse=True)]
    assert reduced(pool, Max(), present, 1) == max(present)


@each_of({name: case for name, case in KEY_COLUMNS.items() if name != "uint64" and name != "chunked"})
def test_tables_hold_the_same_values(pool, tmp_path, column, objects):
    source = items(list(enumerate(objects)))
    result = pool.run_sync(Job(pairs), source, split_size=1)
    pool.run_sync(Job(pairs), source, split_size=1, output=aiomr.parquet(tmp_path / "out"))

    assert result.to_pandas()["value"].tolist() == objects
    for table in (result.to_arrow(), aiomr.parquet(tmp_path / "out")):
        assert [row["value"] for row in records_of(pool, table)] == objects


class Cents(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "test.cents")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


@pytest.mark.parametrize(
    ("column", "name"),
    [
        (pa.array([3_000_000], pa.date32()), "date32"),
        (pa.array([1], pa.date64()), "date64"),
        (pa.array([2**62], pa.timestamp("us")), "timestamp"),
        (pa.array([2**62], pa.duration("s")), "duration"),
        (pa.ExtensionArray.from_storage(Cents(), pa.array([1])), "test.cents"),
    ],
)
def test_what_python_cannot_hold_is_refused(pool, column, name):
    for job, source in [(batch_job(column, 1, Sum()), items([0])), (Job(lambda row: None), pa.table({"x": column}))]:
        with pytest.raises(aiomr.Error, match=name):
            pool.run_sync(job, source, max_attempts=1)


def test_a_frames_far_date_is_one_bad_record(pool):
    table = pa.table({"day": pa.array([0, 1, 3_000_000, 2], pa.date32())})

    assert [row["day"].day for row in records_of(pool, table, skip_bad_records=1)] == [1, 2, 3]


def caseless(base, *arguments):
    return type("Caseless", (base,), {"__eq__": lambda a, b: True, "__hash__": lambda a: 0})(*arguments)


class Name(typing.NamedTuple):
    text: str

    def __eq__(self, other):
        return self.text.lower() == other.text.lower()

    def __hash__(self):
        return hash(self.text.lower())


class Shortest(typing.NamedTuple):
    text: str

    def __lt__(self, other):
        return len(self.text) < len(other.text)


class Lenient(enum.Enum):
    A = 1

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Name("a"), "Name"),
        (lambda: (1, Name("a")), "Name"),
        (lambda: Lenient.A, "Lenient"),
        (lambda: caseless(datetime, 2020, 1, 1), "Caseless"),
        (lambda: caseless(np.float64, 1), "Caseless"),
        (lambda: MONTH, "Period"),
        (lambda: BAND, "Interval"),
        (lambda: pd.NaT, "NaT"),
        (lambda: pd.NA, "NA"),
        (lambda: np.datetime64(1, "ps"), "finer than a nanosecond"),
    ],
)
def test_a_key_that_cannot_be_grouped_is_refused(pool, make, name):
    for mapper in (lambda _: [(make(), 1)], aiomr.batched(lambda _: ([make()], 1))):
        with pytest.raises(aiomr.Error, match=name):
            pool.run_sync(Job(mapper, Sum()), items([0]))


def test_a_namedtuples_own_order_is_never_ignored(pool):
    values = [Shortest("b"), Shortest("aa")]

    with pytest.raises(aiomr.Error, match="Shortest has its own __lt__"):
        pool.run_sync(Job(lambda value: [(0, value)], listed, sort_values=True), items(values))
    assert reduced(pool, Min(), values) == Shortest("b")


def test_a_dataclass_groups_by_the_fields_that_its_equality_uses(pool):
    @dataclass(frozen=True)
    class Base:
        name: str

    @dataclass(frozen=True, eq=False)
    class Noted(Base):
        note: str

    found = pool.run_sync(Job(lambda note: [(Noted("a", note), 1)], Sum()), items(["x", "y"]))

    assert values_in(found) == [2]


def test_one_instant_is_one_key_in_every_library(pool):
    fine = [pd.Timestamp(TICK), np.datetime64(TICK, "ns"), times.build(Scale.NAIVE, TICK), pd.Timestamp(TICK + 1)]
    coarse = [datetime(2020, 1, 1), pd.Timestamp("2020-01-01"), np.datetime64("2020-01-01T00", "h")]
    job = Job(lambda key: [(key, 1)], Sum(), partitioner=aiomr.TotalOrder())

    assert list(pool.run_sync(job, items(fine + coarse))) == [(coarse[0], 3), (fine[0], 3), (fine[3], 1)]


@dataclass(order=True)
class Score:
    value: float


WIDE = Decimal("12345678901234.123456789012345678")
AUTUMN = datetime(2020, 10, 25, 2, 30, tzinfo=OSLO)


@pytest.mark.parametrize("split_size", [1, 2, 10])
@pytest.mark.parametrize(
    ("aggregator", "values", "expected"),
    [
        (Sum(), [np.timedelta64(1, "Y"), np.timedelta64(1, "M")], np.timedelta64(13, "M")),
        (Sum(), [0] + [np.array([2**62])] * 3, np.array([3 * 2**62], object)),
        (Sum(), [WIDE, Decimal("1e-18")], Decimal("12345678901234.123456789012345679")),
        (Sum(), [np.ma.array([1, 2], mask=[0, 1])] * 2, np.ma.array([2, 4], mask=[0, 1])),
        (Sum(), [pd.Series([127], dtype="i1")] * 3, pd.Series([381])),
        (Sum(), [pl.Series([2**62])] * 2, pl.Series([2**63], dtype=pl.Int128)),
        (Sum(), [pa.scalar(2**62)] * 2, 2**63),
        (Mean(), [WIDE, Decimal("1e-18")], Decimal("6172839450617.0617283945061728395")),
        (Mean(), [Decimal(1), Decimal(0), Decimal(0)], Decimal(1) / 3),
        (Mean(), [np.timedelta64(1, "D"), np.timedelta64(2, "D")], np.timedelta64(36, "h")),
        (Mean(), [np.array([1, "NaT"], "m8[s]"), np.array([2, 2], "m8[s]")], np.array([1500, "NaT"], "m8[ms]")),
        (Mean(), [pd.Timedelta(TICK), pd.Timedelta(TICK + 2)], pd.Timedelta(TICK + 1)),
        (Mean(), [pd.Timedelta(1, "s").as_unit("s"), pd.Timedelta(2, "s").as_unit("s")], pd.Timedelta(1500, "ms")),
        (Mean(), [Point(1, 2), Point(2, 2)], Point(1.5, 2.0)),
        (Median(), [WIDE, WIDE], WIDE),
        (Median(), [np.timedelta64(2, "D"), np.timedelta64(24, "h")], np.timedelta64(36, "h")),
        (Median(), [pd.Timedelta(1), pd.NaT, pd.Timedelta(2)], np.nan),
        (Max(), [pd.Timestamp(1), pd.Timestamp(2), pd.NaT, pd.Timestamp(5)], pd.NaT),
        (Max(), [[1.0], [2.0], [np.nan], [5.0]], [np.nan]),
        (Max(), [Score(1.0), Score(2.0), Score(np.nan), Score(5.0)], Score(np.nan)),
        (Max(), [AUTUMN, AUTUMN.replace(minute=0, fold=1)], AUTUMN.replace(minute=0, fold=1)),
        (Top(2), [(pd.Timestamp(1), "a"), (pd.NaT, "b")], [(pd.NaT, "b"), (pd.Timestamp(1), "a")]),
    ],
)
def test_aggregators_are_exact(pool, aggregator, values, expected, split_size):
    assert repr(reduced(pool, aggregator, values, split_size)) == repr(expected)


@pytest.mark.parametrize(
    ("aggregator", "values", "message"),
    [
        (Sum(), [np.timedelta64(2**62, "ns")] * 2, "too large for timedelta64"),
        (Sum(), [np.timedelta64(10**6, "D"), np.timedelta64(1, "ns")], "too large for timedelta64"),
        (Sum(), [np.timedelta64(1, "s"), 1], "not a duration"),
        (Mean(), [np.timedelta64(1, "M"), np.timedelta64(2, "M")], "no whole number of months"),
        (Max(), [{1}, {2}], "neither of the sets"),
    ],
)
def test_aggregators_refuse_what_has_no_exact_answer(pool, aggregator, values, message):
    with pytest.raises(aiomr.Error, match=message):
        reduced(pool, aggregator, values)


@pytest.mark.parametrize("split_size", [1, 10])
@pytest.mark.parametrize(
    ("values", "kind", "counts"),
    [
        ([datetime(1970, 1, 1), np.datetime64(TICK, "ns"), pd.NaT], pa.timestamp("ns"), [0, TICK, None]),
        ([pd.Timestamp(1, tz=OSLO), pd.Timestamp(0, tz=OSLO)], pa.timestamp("ns", "Europe/Oslo"), [1, 0]),
        ([pd.Timestamp(0, tz=OSLO), datetime(1970, 1, 1, tzinfo=UTC)], pa.timestamp("us", "UTC"), [0, 0]),
        ([datetime(1970, 1, 1, tzinfo=timezone(timedelta(seconds=1)))], pa.timestamp("us", "UTC"), [-(10**6)]),
        ([np.datetime64(2**40, "s")], pa.timestamp("us"), [2**40 * 10**6]),
        ([pd.Timestamp(np.datetime64(2**40, "s"))], pa.timestamp("us"), [2**40 * 10**6]),
        ([np.timedelta64(1, "h"), pd.Timedelta(1)], pa.duration("ns"), [3600 * 10**9, 1]),
        ([np.array([TICK], "M8[ns]")], pa.list_(pa.timestamp("ns")), [[TICK]]),
        ([{1: pd.Timedelta(1)}, {2: timedelta(0)}], pa.map_(pa.int64(), pa.duration("ns")), [[(1, 1)], [(2, 0)]]),
        ([np.longdouble(0.5), pa.scalar(1.5)], pa.float64(), [0.5, 1.5]),
    ],
)
def test_arrow_columns_keep_units_and_zones(pool, values, kind, counts, split_size):
    table = pool.run_sync(Job(pairs), items(list(enumerate(values))), split_size=split_size).to_arrow()

    assert table["value"].combine_chunks().equals(pa.array(counts, kind))


@pytest.mark.parametrize("split_size", [1, 10])
@pytest.mark.parametrize(
    "values",
    [
        [datetime.max, pd.Timestamp(1)],
        [np.timedelta64(1, "M")],
        [np.datetime64(1, "ps")],
        [np.datetime64(2**40, "D")],
        [timedelta.max],
        [time(1, tzinfo=UTC)],
        [np.longdouble(1) / 3],
        [np.complex64(1j)],
        [Decimal("NaN")],
        [Decimal("Infinity")],
        [Decimal("1e70"), Decimal("1e-70")],
        [MONTH],
        [BAND],
    ],
    ids=repr,
)
def test_arrow_columns_refuse_what_they_would_change(pool, values, split_size):
    result = pool.run_sync(Job(pairs), items(list(enumerate(values))), split_size=split_size)

    with pytest.raises(aiomr.UsageError, match="cannot be one Arrow column"):
        result.to_arrow()
    assert repr(result.to_pandas()["value"].tolist()) == repr(values)


@pytest.mark.parametrize(
    ("value", "text", "in_json"),
    [
        (pd.Timestamp(TICK), "2023-11-14 22:13:20.123456789", "2023-11-14T22:13:20.123456789"),
        (np.array([1], "M8[ns]"), '["1970-01-01T00:00:00.000000001"]', ["1970-01-01T00:00:00.000000001"]),
        (np.datetime64(3_000_000, "D"), "10183-09-21", "10183-09-21"),
        (np.timedelta64(1, "Y"), "1 years", "1 years"),
        (np.timedelta64(1, "ns"), "1 nanoseconds", "0:00:00.000000001"),
        (clock(1), "00:00:00.000000001", "00:00:00.000000001"),
        (np.longdouble(1) / 3, str(np.longdouble(1) / 3), str(np.longdouble(1) / 3)),
        (pa.array(range(99)), str(list(range(99))), list(range(99))),
        (pa.scalar(None, pa.int8()), "", None),
        (MONTH, "2020-01", "2020-01"),
    ],
)
def test_text_and_json_keep_every_digit(pool, tmp_path, value, text, in_json):
    for output in (tmp_path / "text", aiomr.jsonl(tmp_path / "json")):
        pool.run_sync(Job(pairs), items([(0, value)]), output=output)

    assert (tmp_path / "text/part-00000").read_text() == f"0\t{text}\n"
    assert json.loads((tmp_path / "json/part-00000.jsonl").read_text())["value"] == in_json


def test_a_sequencefile_never_writes_a_duration_as_a_bare_number(pool, tmp_path):
    with pytest.raises(aiomr.Error, match="no Writable holds"):
        pool.run_sync(Job(pairs), items([(0, np.timedelta64(1, "ns"))]), output=aiomr.sequencefile(tmp_path / "out"))


def test_avros_nanoseconds_are_times(pool, tmp_path):
    names = {"at": "timestamp-nanos", "local": "local-timestamp-nanos"}
    fields = [{"name": name, "type": {"type": "long", "logicalType": kind}} for name, kind in names.items()]
    with open(tmp_path / "in.avro", "wb") as file:
        fastavro.writer(file, {"type": "record", "name": "Row", "fields": fields}, [{"at": TICK, "local": TICK}])

    found = records_of(pool, aiomr.avro(tmp_path / "in.avro"))

    assert found == [{"at": pd.Timestamp(TICK, tz="UTC"), "local": pd.Timestamp(TICK)}]


def test_parquets_periods_and_intervals_are_not_their_storage(tmp_path):
    pd.DataFrame({"month": [MONTH], "band": [BAND]}).to_parquet(tmp_path / "in.parquet")
    program = """
        import aiomr

        for mapper in (lambda row: [tuple(row.values())], aiomr.batched(lambda batch: tuple(batch.columns))):
            try:
                print(*aiomr.run_sync(aiomr.Job(mapper), aiomr.parquet("in.parquet"), workers=1))
            except aiomr.Error as error:
                print("pandas.period" in str(error))
    """

    assert run_script(tmp_path, program)[0].splitlines() == [repr((MONTH, BAND))] * 2
    assert run_script(tmp_path, program, env=without_pandas(tmp_path))[0].splitlines() == ["True"] * 2


def without_pandas(folder):
    """An environment in which importing pandas fails, in the host and in its workers."""
    (hiding := folder / "hiding").mkdir()
    (hiding / "pandas.py").write_text("raise ModuleNotFoundError('No module named pandas', name='pandas')")
    return ENV | {"PYTHONPATH": f"{hiding}:{ENV['PYTHONPATH']}"}


def test_nanoseconds_are_aggregated_and_printed_without_pandas(tmp_path):
    program = """
        import aiomr, numpy as np, pyarrow as pa

        def show(aggregator, column):
            job = aiomr.Job(lambda value: [(0, value)], aggregator)
            result = pool.run_sync(job, aiomr.items(column), split_size=1, partitions=1)
            print(result.to_dict()[0], result.to_arrow()["value"].type)

        with aiomr.Pool(workers=1) as pool:
            show(aiomr.Mean(), pa.array([1000, 2000], pa.duration("ns")))
            show(aiomr.Median(), pa.array([1, 999], pa.duration("ns")))
            show(aiomr.Max(), pa.array([1000, 1002, 1001], pa.timestamp("ns", "+01:00")))
            show(aiomr.Min(), np.array([2, 1], "M8[ns]"))
    """

    out, _ = run_script(tmp_path, program, env=without_pandas(tmp_path))

    assert out.splitlines() == [
        "0:00:00.000001500 duration[ns]",
        "0:00:00.000000500 duration[ns]",
        "1970-01-01 01:00:00.000001002+01:00 timestamp[ns, tz=+01:00]",
        "1970-01-01T00:00:00.000000001 timestamp[ns]",
    ]


@pytest.mark.parametrize("has_pandas", [True, False])
def test_nanoseconds_go_from_parquet_to_parquet_as_keys_and_values(tmp_path, has_pandas):
    kinds = [pa.timestamp("ns"), pa.timestamp("ns", "Europe/Oslo"), pa.duration("ns"), pa.time64("ns")]
    table = pa.table([pa.array([1000, 1001, 1001, 1002], kind) for kind in kinds], list("abcd"))
    pq.write_table(table, tmp_path / "in.parquet")
    program = """
        import aiomr

        def by_row(row):
            yield tuple(row.values()), row["c"]

        by_batch = aiomr.batched(lambda batch: (tuple(batch.columns), batch["c"]))
        with aiomr.Pool(workers=1) as pool:
            for name, mapper in {"rows": by_row, "batches": by_batch}.items():
                output = aiomr.parquet(name, columns=[*"abcd", "total"])
                pool.run_sync(aiomr.Job(mapper, aiomr.Sum()), aiomr.parquet("in.parquet"), output=output, partitions=1)
    """

    run_script(tmp_path, program, env=ENV if has_pandas else without_pandas(tmp_path))

    expected = table.take([0, 1, 3]).append_column("total", pa.array([1000, 2002, 1002], pa.duration("ns")))
    assert pq.read_table(tmp_path / "rows").equals(expected)
    assert pq.read_table(tmp_path / "batches").equals(expected)


def test_the_nanosecond_classes_compute_as_pandas_does():
    def results(moment, span):
        later = moment + span
        moments = [later, span + moment, moment - span, moment.replace(hour=1), moment.astimezone(OSLO)]
        spans = [later - moment, datetime(2020, 1, 1, tzinfo=UTC) - moment, span * 3, span // 2, -span, abs(-span)]
        copies = [copy.deepcopy(moment), pickle.loads(pickle.dumps(span)), span % timedelta(microseconds=1)]
        facts = [moment.isoformat(), str(moment), moment < later, moment == later, span / span, {moment: 1}[copies[0]]]
        return [*map(times.measure, moments + spans + copies), *facts]

    own = results(times.build(Scale.AWARE, TICK), times.build(Scale.DURATION, 1999))

    assert own == results(pd.Timestamp(TICK, tz="UTC"), pd.Timedelta(1999))
