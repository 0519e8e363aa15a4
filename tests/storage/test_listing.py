"""Which files a path, a folder or a glob stands for."""

import os
import random
from pathlib import Path

import pytest
from support.helpers import records_of
from support.streaming_helpers import translated

import aiomr

RECURSIVE = "-D mapreduce.input.fileinputformat.input.dir.recursive=true"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*names, text="x\n"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def listed(*paths):
    return [file.path for file in aiomr.text(*paths).files()]


def streamed(line):
    return [os.path.relpath(file.path) for file in translated(f"{line} -output out").source.files()]


def test_overlapping_globs(pool):
    put("train/train.txt")
    assert records_of(pool, ["train/*", "*/train.txt"]) == ["x"]


@pytest.mark.parametrize(
    ("paths", "times"),
    [
        (["d/a.txt", "d/a.txt"], 2),
        (["d/a.txt", "./d/a.txt", "d/*"], 2),
        (["d", "d/"], 2),
        (["d/*", "d/a.txt"], 1),
        (["d", "d/a.txt"], 1),
        (["d/*", "d/*"], 1),
        (["d", "linked"], 1),
        (["d/a.txt", "d/soft.txt", "d/hard.txt"], 1),
        (["**"], 1),
        (["**/**/*.txt"], 1),
        (["*/../*/*.txt"], 1),
    ],
)
def test_only_a_path_that_is_typed_again_is_read_again(paths, times):
    put("d/a.txt")
    os.symlink("a.txt", "d/soft.txt")
    os.link("d/a.txt", "d/hard.txt")
    os.symlink("d", "linked")
    assert len(listed(paths)) == times


def test_loops_of_links_end_and_lead_to_nothing_outside():
    put("outside.txt", "d/a/1.txt", "d/b/2.txt")
    for link, target in {"d/a/b": "../b", "d/b/a": "../a", "d/here": ".", "d/up": ".."}.items():
        os.symlink(target, link)
    assert listed("d/**") == streamed(f"{RECURSIVE} -input d") == ["d/a/1.txt", "d/a/b/2.txt"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("src/**/*.py", ["src/__init__.py", "src/_vendor/six.py", "src/main.py"]),
        ("src/*.p[xy]", ["src/__init__.py", "src/main.py"]),
        ("src/*", ["src/main.py"]),
        ("src/*.*", ["src/main.py"]),
        ("src/**", ["src/main.py"]),
        ("src/_*.py", ["src/__init__.py"]),
        ("src/.*", ["src/._main.py"]),
        ("src/_vendor/*", ["src/_vendor/six.py"]),
    ],
)
def test_a_glob_that_names_an_extension_matches_underscores(pattern, expected):
    put("src/__init__.py", "src/main.py", "src/_SUCCESS", "src/._main.py", "src/_vendor/six.py", "src/_temporary/0.py")
    assert listed(pattern) == expected


@pytest.mark.parametrize("name", ["export [2024]", "what?", "a{1}", "[!x]"])
def test_a_folder_that_exists_is_taken_literally(name):
    put(f"in/{name}/a.txt", "in/export 2/b.txt", "in/whats/b.txt", "in/a1/b.txt", "in/y/b.txt")
    expected = [f"in/{name}/a.txt"]
    assert listed(f"in/{name}/*.txt") == listed(f"*/{name}/**") == listed(f"in/{name}") == expected
    assert streamed(f"-input 'in/{name}/*.{{txt,log}}'") == expected


@pytest.mark.parametrize("hidden", ["_data.txt", ".data", "_temporary/0/part-00000"])
def test_input_that_is_all_passed_over_is_an_error(hidden):
    put("good.txt", f"in/{hidden}", "in/_SUCCESS")
    named = hidden.partition("/")[0]
    with pytest.raises(aiomr.InputNotFound, match=f"in/{named} is passed over"):
        listed("good.txt", "in")
    with pytest.raises(aiomr.InputNotFound, match=f"in/{named} is passed over"):
        streamed("-input in")


def test_other_ways_to_pass_over_everything():
    put("in/day/a.txt", "old/a.lzo.index")
    with pytest.raises(aiomr.InputNotFound, match=r"in/day is passed over.*recursive=true"):
        streamed("-D mapreduce.input.fileinputformat.input.dir.nonrecursive.ignore.subdirs=true -input in")
    with pytest.raises(aiomr.InputNotFound, match="only an index"):
        listed("old")
    with pytest.raises(aiomr.UsageError, match="-input is empty"):
        streamed("-input ''")


def test_an_earlier_jobs_empty_output_is_an_empty_input():
    put("in/_SUCCESS", "in/._SUCCESS.crc", "in/.DS_Store")
    put("in/.gitkeep", text="")
    assert listed("in") == streamed("-input in") == []


def test_a_url_that_has_lost_a_slash_is_never_a_local_path():
    put("s3:/bucket/a.txt")
    with pytest.raises(aiomr.UsageError, match="lost a slash"):
        listed(Path("s3://bucket/a.txt"))
    with pytest.raises(aiomr.UsageError, match="lost a slash"):
        streamed("-input s3:/bucket/a.txt")
    assert listed("./s3:/bucket") == ["./s3:/bucket/a.txt"]


def test_a_file_url_is_read():
    put("my data/a.txt")
    assert listed(Path("my data").absolute().as_uri()) == [os.path.abspath("my data/a.txt")]


def test_streaming_keeps_hadoops_globs():
    put("in/_a.txt", "in/b.txt", "in/_d/c.txt", "in/e/f/g.txt", "in/*.log", "in/h.log")
    assert streamed("-input in/*.txt") == ["in/b.txt"]
    assert streamed("-input in/**/*.txt") == ["in/_d/c.txt"]
    assert streamed("-input in/{b.txt,e/f} in/[^x].txt") == ["in/b.txt", "in/e/f/g.txt", "in/b.txt"]
    assert streamed(r"-input 'in/\*.l?g'") == ["in/*.log"]
    with pytest.raises(aiomr.InputNotFound, match="is hidden"):
        streamed("-input in/_a.txt")


def reachable(folder, parts, has_extension, above=()):
    """The real paths of the files that a glob reaches, found by trying every way that has no loop."""
    if not parts:
        return {folder.resolve()} if folder.is_file() else set()
    if not folder.is_dir():
        return set()
    part, *rest = parts
    shown = [each for each in folder.iterdir() if each.name[0] != "." and (each.name[0] != "_" or has_extension)]
    if part != "**":
        ways = [reachable(each, rest, has_extension) for each in shown if each.name.endswith(part[1:])]
        return set().union(*ways)
    above = (*above, folder.resolve())
    below = [each for each in shown if each.resolve() not in (*above, *folder.resolve().parents)]
    ways = [reachable(each, parts, has_extension, above) for each in below]
    return reachable(folder, rest or ["*"], has_extension).union(*ways)


@pytest.mark.parametrize("seed", range(60))
def test_random_trees_give_each_reachable_file_once(seed):
    rng = random.Random(seed)
    root = Path(rng.choice(["in", "in [1]"]))
    folders = [root]
    for number in range(4):
        folders.append(rng.choice(folders) / f"{rng.choice(['', '', '_', '.'])}d{number}")
    files = [
        rng.choice(folders) / f"{rng.choice(['', '', '_', '.'])}f{number}{rng.choice(['.txt', '.log'])}"
        for number in range(12)
    ]
    put(root / "first.txt", *files, *(folder / ".keep" for folder in folders))
    for number in range(4):
        target = rng.choice(rng.choice([files, folders]))
        (rng.choice(folders) / f"link{number}{target.suffix}").symlink_to(target.absolute())
    globs = rng.choices(["**", "**/*", "**/*.txt", "*.txt", "**/**/*.txt"], k=rng.randrange(1, 4))

    found = [Path(path).resolve() for path in listed([f"{root}/{each}" for each in globs])]

    assert sorted(found) == sorted(set().union(*(reachable(root, each.split("/"), "." in each) for each in globs)))
