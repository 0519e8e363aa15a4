"""The options and properties that the cases from Hadoop leave out."""

import gzip
import io
import math
import os
import random
import re
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.helpers import parts_of, records_of
from support.streaming_helpers import shell_script, stream, translated

import aiomr
from aiomr.hadoop.java import float_text

IO = "-input in -output out"
CODECS = "org.apache.hadoop.io.compress."


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").write_bytes(b"b\t1\na\t2\n")


def parts(pool, line):
    stream(pool, line, overwrite=True)
    return parts_of("out")


def test_properties_become_settings():
    speculative = "-Dmapreduce.job.speculative."
    options = translated(
        f"-Dmapred.map.max.attempts=2 -Dmapreduce.task.timeout=1500 -Dmapreduce.reduce.speculative=FALSE "
        f"{speculative}speculative-cap-running-tasks=0.5 {speculative}speculative-cap-total-tasks=0.25 "
        f"{speculative}minimum-allowed-tasks=3 {speculative}retry-after-speculate=2000 "
        f"{speculative}retry-after-no-speculate=500 -Dmapreduce.job.reduces=9 -Dmapred.compress.map.output=true "
        f"-Dmapreduce.map.output.compress.codec={CODECS}GzipCodec {IO} -mapper cat -numReduceTasks 3"
    ).options
    waits = {"wait_after_backup": 2, "wait_after_none": 0.5}
    caps = {"cap_running": 0.5, "cap_total": 0.25, "min_backups": 3}
    assert options.pop("speculation") == aiomr.Speculation(reduces=False, split=False, **caps, **waits)
    assert options.pop("output").paths == ["out"]
    assert options == {"partitions": 3, "shuffle_codec": "gzip", "max_attempts": 2, "task_timeout": 1.5}
    assert translated(f"-D mapred.task.timeout=0 {IO}").options["task_timeout"] is None


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("-input in -mapper cat", "-output is missing"),
        (f"{IO} -mapper", "-mapper needs a value"),
        (f"{IO} -files in", "-files is a generic option"),
        (f"{IO} -mapper com.example.MyMapper", "com.example.MyMapper"),
        (
            f"{IO} -mapper cat -partitioner org.apache.hadoop.mapreduce.lib.partition.KeyFieldBasedPartitioner",
            "mapreduce",
        ),
        (f"{IO} -inputformat com.example.Xml", "com.example.Xml"),
        (f"{IO} -outputformat com.example.Many", "com.example.Many"),
        (f"{IO} -inputreader StreamXmlRecord,begin=a,end=b", "StreamXmlRecord"),
        (f"{IO} -io typedbytes", "typedbytes"),
        (f"{IO} -reducer cat", "-mapper cat"),
        (f"{IO} -numReduceTasks two", "'two'"),
        ("-input in -output hdfs://namenode/out", "hdfs://namenode/out is not on this machine"),
        (f"-files hdfs:///m.py {IO} -mapper m.py", "hdfs:///m.py is not on this machine"),
        (f"-D stream.map.output=rawbytes {IO}", "stream.map.output=rawbytes"),
        (f"-D mapred.max.map.failures.percent=5 {IO}", "maxpercent=5"),
        (f"-D mapred.output.key.comparator.class=com.example.Order {IO}", "com.example.Order"),
        (f"-D mapred.output.compress=true -D mapred.output.compression.codec=gzip {IO}", "codec gzip"),
        (f"-D a=${{a}} {IO} -mapper cat", "refer to itself"),
    ],
)
def test_what_cannot_work_is_refused_by_name(line, named):
    with pytest.raises(aiomr.UsageError, match=re.escape(named)):
        translated(line)


def test_a_remote_input_is_explained_and_a_file_uri_is_read(pool):
    with pytest.raises(aiomr.InputNotFound, match="hadoop fs -get"):
        stream(pool, "-input hdfs://namenode/in -output out -mapper cat")
    assert parts(pool, f"-input file://{os.getcwd()}/in -output file:out -mapper cat") == [b"a\t2\nb\t1\n"]


def test_cluster_properties_reach_the_environment_and_the_last_name_wins(pool):
    Path("site.xml").write_text("<configuration><property><name>my.x</name><value>1</value></property></configuration>")
    line = "-conf site.xml -D mapreduce.job.queuename=a -D mapred.job.queue.name=b -D mapreduce.map.memory.mb=9"
    mapper = "printenv my_x mapreduce_job_queuename mapred_job_queue_name mapreduce_map_memory_mb mapred_task_is_map"
    assert parts(pool, f"{line} {IO} -mapper '{mapper}' -reducer NONE")[0].split() == [b"1", b"b", b"b", b"9", b"true"]


@pytest.mark.parametrize(
    ("properties", "counts"),
    [
        ("", [105]),
        ("-D mapreduce.job.maps=2", [53, 52]),
        ("-D fs.local.block.size=500", [54, 51]),  # the last split may be a tenth larger, and the largest comes first
        ("-D dfs.blocksize=400", [41, 40, 24]),
        ("-D mapreduce.job.maps=50 -D mapred.min.split.size=700", [71, 34]),
    ],
)
def test_splits_are_sized_and_numbered_as_in_hadoop(pool, properties, counts):
    Path("in").write_bytes(b"123456789\n" * 105)
    assert list(map(int, parts(pool, f"{properties} {IO} -mapper 'wc -l' -reducer NONE"))) == counts


def test_folders_are_read_recursively_on_request_and_may_be_empty(pool):
    Path("tree/deep").mkdir(parents=True)
    assert parts(pool, "-input tree/deep -output out -mapper cat") == [b""]
    assert parts(pool, "-input tree/deep -output out -mapper cat -reducer NONE") == []
    Path("tree/deep/x[1]").write_text("x\n")
    assert parts(pool, "-D mapred.input.dir.recursive=true -input tree in -output out -mapper cat") == [
        b"a\t2\nb\t1\nx\t\n"
    ]


def test_with_no_mapper_the_keys_are_offsets(pool):
    Path("in").write_bytes(b"first\r\nsecond\nx\n")
    Path("in.gz").write_bytes(gzip.compress(b"ab\ncd"))
    assert parts(pool, f"{IO} -numReduceTasks 2") == [b"0\tfirst\n14\tx\n", b"7\tsecond\n"]
    assert parts(pool, "-input in.gz -output out") == [b"0\tab\n3\tcd\n"]
    assert parts(pool, f"{IO} -inputformat KeyValueTextInputFormat -reducer 'head -1'") == [b"first\t\n"]


def test_n_line_input_gives_each_line_once_even_after_an_empty_first_line(pool):
    Path("in").write_bytes(b"\nab\n\nc")
    found = parts(pool, f"{IO} -mapper cat -reducer NONE -inputformat NLineInputFormat")
    assert sorted(found) == [b"0\t\n", b"1\tab\n", b"4\t\n", b"5\tc\n"]


def test_a_record_delimiter_replaces_line_endings(pool):
    Path("in").write_bytes(b"a;;b\nc;;;d;;")
    assert parts(pool, f"'-Dtextinputformat.record.delimiter=;;' {IO}") == [b"0\ta\n3\tb\nc\n8\t;d\n"]
    assert parts(pool, f"'-Dtextinputformat.record.delimiter=;;' {IO} -mapper 'wc -c'") == [b"9\t\n"]


@pytest.mark.parametrize("combiner", ["", "-combiner cat"])
def test_repeated_lines_are_shuffled_once_and_reach_the_reducer_as_printed(pool, combiner):
    rng = random.Random(5)
    kinds = [
        ["a\t1", "b\t1", "\t1"],
        ["a\tx\ty", "c\t", "d\t" + "z" * 500],
        ["a\t1", "a\t2", "b\t3"],  # counting their repeats would reorder the values of "a"
        [f"b\t{number}" for number in range(10_000)],
    ]
    files = [rng.choices(kind, k=3000) for kind in kinds]
    Path("many").mkdir()
    for number, lines in enumerate(files):
        Path("many", str(number)).write_text("\n".join(lines))
    result = stream(pool, f"-input many -output out -mapper cat -reducer cat {combiner}")

    printed = [line for lines in sorted(files, key=lambda lines: -len("".join(lines))) for line in lines]
    assert Path("out/part-00000").read_text().splitlines() == sorted(printed, key=lambda line: line.split("\t")[0])
    assert result.stats.map.records_out == result.stats.reduce.records_in == 12_000
    assert (result.stats.combine.records_in, result.stats.shuffle.records_in) == (
        (12_000, 12_000) if combiner else (0, 6006)
    )


def test_lazy_output_keeps_the_numbers_of_the_parts_that_it_writes(pool):
    stream(pool, f"{IO} -mapper cat -numReduceTasks 5 -lazyOutput")
    assert sorted(os.listdir("out")) == ["_SUCCESS", "part-00003", "part-00004"]


def test_one_jobs_sequencefiles_feed_the_next(pool):
    compress = f"-Dmapred.output.compress=true -Dmapred.output.compression.codec={CODECS}SnappyCodec"
    stream(
        pool, f"{compress} -input in -output seq -mapper cat -numReduceTasks 5 -outputformat SequenceFileOutputFormat"
    )
    assert len(parts_of("seq")) == 5
    assert records_of(pool, aiomr.sequencefile("seq")) == [("a", "2"), ("b", "1")]
    assert parts(pool, "-input seq -output out -inputformat SequenceFileInputFormat -reducer cat") == [b"a\t2\nb\t1\n"]


def test_a_task_has_a_folder_of_its_own_with_what_its_command_names(pool):
    Path("bin").mkdir()
    command = shell_script("bin/mapper", "echo changed > list; touch litter; ./helper; cat $1")
    shell_script("helper", "echo helped")
    Path("list").write_text("kept")
    assert parts(pool, f"-files helper,list {IO} -mapper '{command} in'") == [b"a\t2\nb\t1\nhelped\t\n"]
    assert Path("list").read_text() == "kept" and not Path("litter").exists() and not os.access("helper", os.X_OK)


def test_side_files_are_refused_and_not_dropped(pool):
    command = shell_script("side", 'touch "${mapreduce_task_output_dir#file:}/extra"')
    with pytest.raises(aiomr.TaskFailed, match="left 'extra'"):
        stream(pool, f"{IO} -mapper {command}")


def write_tar(name, entries):
    """An entry's content is bytes for a file, or a str for a link."""
    with tarfile.open(name, "w:gz") as archive:
        for path, content in entries:
            entry = tarfile.TarInfo(path)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def test_archives_are_unpacked_under_their_name_or_alias(pool):
    write_tar("env.tgz", [("bin/shell", "/bin/sh"), ("run", b"cat words.zip/a/b\n")])
    with zipfile.ZipFile("words.zip", "w") as archive:
        archive.writestr("a/b", "zipped\n")
    line = f"-archives env.tgz#env,words.zip {IO} -input in -mapper 'env/bin/shell env/run'"
    assert parts(pool, line) == [b"zipped\t\n" * 2]


@pytest.mark.parametrize("trick", ["dots", "absolute", "file behind a link", "link behind a link", "zip", "damaged"])
def test_an_archive_cannot_unpack_outside_its_folder(pool, tmp_path, trick):
    name, outside = "bad.zip" if trick == "zip" else "bad.tgz", str(tmp_path / "escaped")
    tars = {
        "dots": [("../" * 20 + outside, b"x")],
        "absolute": [(outside, b"x")],
        "file behind a link": [("link", str(tmp_path)), ("link/escaped", b"x")],
        "link behind a link": [("link", str(tmp_path)), ("link/escaped", "in")],
    }
    if trick == "zip":
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("../" * 20 + outside, "x")
    else:
        write_tar(name, tars[trick]) if trick in tars else Path(name).write_text("not an archive")
    with pytest.raises(aiomr.TaskFailed, match=f"{name} cannot be unpacked"):
        stream(pool, f"-archives {name} {IO} -mapper cat")
    assert not os.path.lexists(outside)


@pytest.mark.parametrize(("line", "cause"), [("word\t1", "TYPE:KEY"), ("LongValueSum:a\t1.5", "takes numbers")])
def test_aggregate_explains_a_bad_line(pool, line, cause):
    Path("in").write_text(line)
    with pytest.raises(aiomr.TaskFailed, match=cause):
        stream(pool, f"{IO} -mapper cat -reducer aggregate")


def test_aggregate_wraps_as_java_does_and_never_decodes(pool):
    Path("in").write_bytes(b"longvaluesum:\xff\t9223372036854775807\nlongvaluesum:\xff\t1\nStringValueMax:a\t\xfe\n")
    assert parts(pool, f"{IO} -mapper cat -reducer aggregate") == [b"a\t\xfe\n\xff\t-9223372036854775808\n"]


def test_doubles_print_as_in_java():
    numbers = [3, -0.0, 0.001, 0.00099, 9999999, 1e7, -1.25e300, math.inf, math.nan]
    texts = ["3.0", "-0.0", "0.001", "9.9E-4", "9999999.0", "1.0E7", "-1.25E300", "Infinity", "NaN"]
    assert [float_text(float(number)) for number in numbers] == texts
