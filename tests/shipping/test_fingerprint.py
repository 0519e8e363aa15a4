"""A fingerprint changes with all that could change a result, and with nothing else."""

import decimal
import json
import random
import sqlite3
import threading

import pytest
from support.helpers import ENV, run_script

import aiomr
from aiomr.shipping import values
from aiomr.shipping.fingerprint import Fingerprint

FILES = {
    "helper.py": "LIMIT = 10\ndef clean(x): return x.strip()[:LIMIT]\ndef unrelated(): return 'helper'\n",
    "lazy.py": "# a remark\nimport deeper\ndef f(x): return deeper.g(x) in {'p', 'q', 'r'}\n",
    "deeper.py": "def g(x): return x + 'deep'\n",
    "plugin.py": "NAME = 'plug'\n",
    "store.py": "import sqlite3\ndb = sqlite3.connect(':memory:')\ndb.execute('create table first(a)')\n",
    "site/library.py": "def f(): pass\n",
    "site/library-1.0.dist-info/RECORD": "library.py,sha256=one,1\n",
    "cases.py": """
import abc, dataclasses, datetime, enum, functools, importlib, os, random, re, threading, typing
import numpy as np
import aiomr, helper, library, store

class Colour(enum.Flag):
    RED = 1
    BLUE = 2

class Base(abc.ABC):
    def size(self): return 'base'

@dataclasses.dataclass(frozen=True)
class Key(Base):
    text: str
    tags: frozenset = frozenset({'a', 'b', 'c'})
    def shout(self): return self.text.upper()

class Row(typing.NamedTuple):
    n: 'int' = 77

def adder(n):
    return lambda x, step=3, *, by=4: x + n + step + by

@functools.lru_cache
def cached(x): return x * 1001

def importing(x):
    import lazy
    return lazy.f(x)

STOP = {'the', 'a', 'of', ('x', 1), Key('k'), Key('l'), Colour.RED, Colour.BLUE, datetime.date(2020, 1, 2), None}
LOOP = ['loop']; LOOP.append(LOOP)
ARRAY = np.arange(5000)
SMALL, LARGE = aiomr.broadcast({'tea', 'milk', Row()}), aiomr.broadcast([{'big', 'set'}, bytes(2 << 20)])
RNG, NUMPY_RNG, LOCK, PATTERN = random.Random(5), np.random.default_rng(6), threading.Lock(), re.compile('a+')
MODULE, VARIABLE = 'plugin', 'SHOP'
A, B = [], []
def later(): return 'later job'
CASES = {
    'constant': lambda x: x.hash in {'one', 'two', 'three'} or random.random() or np.random.rand(),
    'closure': adder(2),
    'helper': lambda x: helper.clean(x),
    'import': importing,
    'class': lambda x: Key(x),
    'cached': functools.partial(cached),
    'set': lambda x: x in STOP,
    'values': lambda: (LOOP, ARRAY, LOCK, PATTERN, A, B),
    'broadcast': lambda: (SMALL.value, LARGE.value),
    'generator': lambda: (RNG, NUMPY_RNG),
    'variable': lambda: os.environ[VARIABLE],
    'library': lambda: library.f(),
    'remade': lambda: store.db,
    'hash': lambda key, count: hash(key) % count,
}
BY_NAME = lambda: importlib.import_module(MODULE)
""",
}
# Each edit, and the cases whose fingerprints it must change. Only "hash" may change with the hash seed.
EDITS = [
    ("", "", ""),
    ("import abc,", "# a remark\n\n\nimport abc,", ""),
    ("# a remark\nimport deeper", "\n\n\nimport deeper", ""),
    ("def later(): return 'later job'", "def other(): pass", ""),
    ("return 'helper'", "return 0", ""),
    ("A, B = [], []", "A, B = [], []; cached(1); Colour(3); Key('').__reduce_ex__(2); Base.__annotations__", ""),
    ("'three'", "'four'", "constant"),
    ("adder(2)", "adder(2.0)", "closure"),
    ("step=3", "step=5", "closure"),
    ("by=4", "by=5", "closure"),
    ("x + n", "x - n", "closure"),
    ("LIMIT = 10", "LIMIT = 11", "helper"),
    ("strip", "lstrip", "helper"),
    ("'deep'", "'deeper'", "import"),
    ("upper", "lower", "class set"),
    ("'base'", "'root'", "class set"),
    ("BLUE = 2", "BLUE = 4", "set"),
    ("Key('l')", "Key('m')", "set"),
    ("1001", "1002", "cached"),
    ("'loop'", "'ring'", "values"),
    ("A, B = [], []", "A, B = [], []; ARRAY[2500] = 0", "values"),
    ("'a+'", "'a*'", "values"),
    ("A, B = [], []", "A = B = []", "values"),
    ("'milk'", "'rum'", "broadcast"),
    ("'big'", "'huge'", "broadcast"),
    ("= 77", "= 78", "broadcast"),
    ("Random(5)", "Random(7)", "generator"),
    ("default_rng(6)", "default_rng(7)", "generator"),
    ("def later", "os.environ['SHOP'] = 'shut'\ndef later", "variable"),
    ("def later", "os.environ['OTHER'] = '1'\ndef later", ""),
    ("sha256=one", "sha256=two", "library"),
    ("table first", "table second", "remade"),
]
PROGRAM = """
    import json, os, pathlib, sys
    import numpy.random, aiomr
    from aiomr.shipping.fingerprint import Fingerprint

    files, edits = json.load(open("edits.json"))
    sys.dont_write_bytecode = True
    aiomr.Pool  # this loads the engine
    Fingerprint(numpy.random.default_rng()).digest()  # fills caches for the children
    for old, new in edits:
        for name, text in files.items():
            pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(name).write_text(text.replace(old, new))
        if not (child := os.fork()):
            sys.path.append(os.path.abspath("site"))
            sys.path_importer_cache.pop(sys.path[0], None)
            import cases
            found = cases.CASES | {"by name": cases.BY_NAME}
            print(json.dumps({name: Fingerprint(each).digest() for name, each in found.items()}), flush=True)
            os._exit(0)
        os.waitpid(child, 0)  # the unused template process is a child too, and ends after ten seconds
"""


def test_each_edit_changes_the_fingerprints_that_depend_on_it_and_no_others(tmp_path):
    def digests(edits, seed):
        (tmp_path / "edits.json").write_text(json.dumps([FILES, [edit[:2] for edit in edits]]))
        out, err = run_script(tmp_path, PROGRAM, env=ENV | {"PYTHONHASHSEED": seed, "SHOP": "open"})
        assert len(out.splitlines()) == len(edits), err
        return map(json.loads, out.splitlines())

    first, plugged = digests([("", ""), ("'plug'", "'socket'")], "1")
    assert [name for name in first if first[name] != plugged[name]] == ["by name"]
    for (old, new, expected), found in zip(EDITS, digests(EDITS, "2")):
        changed = {name for name in first if first[name] != found[name]} - {"by name"}
        assert changed == {"hash", *expected.split()}, (old, new)


def digest(code, **options):
    return Fingerprint(code, **options).digest()


def test_a_cell_that_is_run_again_keeps_its_fingerprint():
    cell, namespace = "STOP = {'a', 'b'}\ndef mapper(x): return [w for w in x if w in STOP]", {"__name__": "__main__"}
    found = set()
    for number in range(2):
        exec(compile("\n" * number + cell, f"<cell {number}>", "exec"), namespace)
        found.add(digest(namespace["mapper"]))
    assert len(found) == 1


def test_state_is_taken_at_once():
    table = {"a": 1}
    taken, before = Fingerprint(table), digest(table)
    table["a"] = 2
    assert taken.digest() == before != digest(table)


def test_the_settings_that_tasks_adopt_count(tmp_path, monkeypatch):
    found = [digest(abs)]
    with decimal.localcontext() as context:
        decimal.Decimal(1) / 3
        assert digest(abs) == found[0]
        context.prec = 5
        found.append(digest(abs))
    monkeypatch.chdir(tmp_path)
    found.append(digest(abs))
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert len({*found, digest(abs)}) == 4


def test_frames_count_by_their_cells():
    pandas = pytest.importorskip("pandas")
    one, same, other = (pandas.DataFrame({"a": [1, 2], "b": ["x", last]}) for last in "yyz")
    one.describe()
    assert digest(one) == digest(same) != digest(other)


def test_what_cannot_be_summed_up_never_matches():
    for code in (sqlite3.connect(":memory:"), threading.Lock(), aiomr.broadcast(each for each in "ab")):
        assert digest(code, is_inline=True) != digest(code, is_inline=True)


class Client:
    def __init__(self, host, password):
        self.host, self.password = host, password

    def __fingerprint__(self):
        return self.host


def test_an_object_can_say_what_counts():
    assert digest(Client("a", "old")) == digest(Client("a", "new")) != digest(Client("b", "old"))


def test_classes_of_one_name_differ_in_token_and_fingerprint():
    one, other = type("Twin", (), {}), type("Twin", (), {})
    assert values.token_of(one) != values.token_of(other) and digest(one) != digest(other)


def test_random_values_agree_just_when_they_are_the_same():
    def make(rng, depth=3):
        if not depth or rng.random() < 0.3:
            return rng.choice([0, 0.0, -0.0, False, None, "", b"", "0", "x" * rng.choice([70, 71]), b"x" * 70])
        members = [make(rng, depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([list, tuple, lambda each: dict(enumerate(each))])(members)

    made = [make(random.Random(seed)) for seed in range(150)]
    found = {(repr(each), digest(each)) for each in made + [eval(repr(each)) for each in made]}
    assert len(found) == len(dict(found)) == len({second for _, second in found})
