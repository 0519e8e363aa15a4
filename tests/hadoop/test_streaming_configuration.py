"""Configuration files, and the properties and options that Hadoop acts on less visibly."""

import re
import shlex
from pathlib import Path

import pytest
from support.helpers import parts_of
from support.streaming_helpers import stream, translated

import aiomr
from aiomr.hadoop.arguments import parse_arguments

IO = "-input in -output out"
XI = 'xmlns:xi="http://www.w3.org/2001/XInclude"'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").write_text("a.1\n")


def configure(name, body):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"<configuration {XI}>{body}</configuration>")


def entry(value, more="", name="x"):
    return f"<property><name>{name}</name><value>{value}</value>{more}</property>"


def value_of(line, name="x"):
    return parse_arguments(shlex.split(line)).properties[name]


def printed(pool, line):
    stream(pool, line, overwrite=True)
    return b"".join(parts_of("out")).decode()


@pytest.mark.parametrize("line", [f"-conf job.xml {IO}", f"{IO} -additionalconfspec job.xml -debug"])
def test_streaming_reads_every_form_of_configuration(pool, line):
    configure("job.xml", '<property name="stream.map.output.field.separator" value="."/>')
    assert printed(pool, f"{line} -mapper cat") == "a\t1\n"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('<property name="x"><value>1</value></property>', "1"),
        ("<property><value> </value><name>\n x\n</name></property>", " "),
        (entry("a<!-- note --><![CDATA[<]]>&#9;"), "a<\t"),
        (f"<configuration>{entry(1)}</configuration>", "1"),
        (f'<configuration xmlns="urn:any">{entry(1)}</configuration>', "1"),
        (entry(1) + entry(2), "2"),
        (entry(1) + entry(""), "1"),
        (entry(1) + '<property name="x" value=""/>', ""),
        (entry(1, "<final>true</final>") + entry(2), "1"),
        (entry(1) + '<property name="x" final="true"/>' + entry(2), "1"),
        (entry(1) + '<xi:include href="more/outer.xml"/>', "included"),
        ('<xi:include href="more/outer.xml"/>' + entry(1), "1"),
        (f'<xi:include href="more/outer.xml"><xi:fallback>{entry(1)}</xi:fallback></xi:include>', "included"),
        (f'<xi:include href="absent.xml"><xi:fallback>{entry(1)}</xi:fallback></xi:include>', "1"),
        (entry("${env.UNSET_HERE:-a}${env.UNSET_HERE-b}${file.separator}${env.UNSET_HERE}"), "ab/${env.UNSET_HERE}"),
    ],
)
def test_the_forms_of_a_property(body, expected):
    configure("more/outer.xml", '<xi:include href="inner.xml"/>')
    configure("more/inner.xml", entry("included"))
    configure("job.xml", body)
    assert value_of("-conf job.xml") == expected


def test_final_binds_later_files_under_either_name_but_not_the_command_line():
    configure("a.xml", entry(2, "<final>true</final>", "mapred.reduce.tasks") + entry("a"))
    configure("b.xml", entry(3, name="mapreduce.job.reduces") + entry("b"))
    assert value_of("-conf a.xml -conf b.xml", "mapreduce.job.reduces") == "2"
    assert value_of("-D mapreduce.job.reduces=4 -conf a.xml", "mapreduce.job.reduces") == "4"
    assert value_of("-conf a.xml -additionalconfspec b.xml") == "b"
    assert value_of("-D x=c -additionalconfspec b.xml") == "c"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('<xi:include href="absent.xml"/>', "absent.xml cannot be read"),
        ('<xi:include href="job.xml"/>', "job.xml includes itself"),
        ('<xi:include href="hdfs://namenode/a.xml"/>', "not on this machine"),
        ("<property>", "job.xml cannot be read"),
    ],
)
def test_a_file_that_cannot_be_obeyed(body, message):
    configure("job.xml", body)
    with pytest.raises(aiomr.UsageError, match=message):
        value_of("-conf job.xml")


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("-D mapred.reducer.class=com.example.Sum", "mapred.reducer.class"),
        ("-D mapred.mapper.new-api=true", "mapred.mapper.new-api"),
        ("-D mapred.output.committer.class=com.example.Commit", "com.example.Commit"),
        ("-D mapred.working.dir=/data", "working.dir"),
        ("-D io.compression.codecs=com.example.Brotli", "com.example.Brotli"),
        ("-D fs.default.name=hdfs://namenode", "hdfs://namenode"),
        ("-fs namenode:8020", "namenode:8020"),
        ("-D stream.map.output.field.separator=", "stream.map.output.field.separator"),
        pytest.param("-D long=" + "x" * 140_000, "property long", id="long"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(option, named):
    with pytest.raises(aiomr.UsageError, match=re.escape(named)):
        translated(f"{option} {IO} -mapper cat")


def test_properties_that_add_inputs_files_and_variables(pool):
    Path("more").write_text("b\n")
    assert printed(pool, f"-D mapred.input.dir=more {IO} -mapper cat") == "a.1\t\nb\t\n"
    assert printed(pool, f"-D tmpfiles=more#list {IO} -mapper 'cat list'") == "b\t\n"
    variables = "-D mapreduce.map.env=A=1,2,B=$UNSET_HERE/b -D mapreduce.map.env.C=3 -D mapred.child.env=A=0"
    assert printed(pool, f"{variables} {IO} -mapper 'printenv A B C' -reducer NONE") == "1,2\t\n/b\t\n3\t\n"
    assert printed(pool, f"-D stream.jobconf.truncate.limit=2 -D x=abc {IO} -mapper 'printenv x'") == "ab\t\n"


def test_aggregate_in_any_letter_case(pool):
    Path("in").write_text("LongValueSum:a\t1\nLongValueSum:a\t2\n")
    assert printed(pool, f"{IO} -mapper cat -reducer Aggregate") == "a\t3\n"


def test_more_inputs_than_a_variable_can_list(pool):
    folders = [Path(f"{number:0200}") for number in range(700)]
    for folder in folders:
        folder.mkdir()
    line = " ".join(f"-input {folder}" for folder in folders)
    assert printed(pool, f"{line} {IO} -mapper cat -reducer cat") == "a.1\t\n"


@pytest.mark.parametrize("options", ["-mapper cat", "", "-mapper cat -jobconf stream.map.input.ignoreKey=false"])
def test_records_are_counted_and_not_the_lines_within_them(pool, options):
    Path("in").write_text("a\nb\nc;d\ne;f")
    assert stream(pool, f"'-Dtextinputformat.record.delimiter=;' {IO} {options}").stats.map.records_in == 3
