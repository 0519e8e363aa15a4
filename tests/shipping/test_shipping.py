"""A job runs the code and the values that the host had when it was submitted."""

import json
import textwrap
from pathlib import Path

import pytest
from support.helpers import cli, run_script

import aiomr
from aiomr import Job, Sum, items

PRELUDE = """\
import asyncio, importlib, json, os, pathlib, sys, time, aiomr
def first(function, record=0, **options):
    job = aiomr.Job(lambda record: [(0, function(record))])
    return aiomr.run_sync(job, aiomr.items([record]), workers=1, **options).to_dict()[0]
def show(value):
    print(json.dumps(value))
"""


@pytest.fixture
def program(tmp_path):
    """Runs a script beside some modules, and gives what it shows last."""

    def run(source, **modules):
        for name, text in modules.items():
            (file := Path(tmp_path, *name.split("__", 1)).with_suffix(".py")).parent.mkdir(exist_ok=True)
            file.write_text(textwrap.dedent(text))
        return json.loads(run_script(tmp_path, PRELUDE + textwrap.dedent(source))[0].splitlines()[-1])

    return run


@pytest.mark.parametrize("backend", ["local", "inline"])
async def test_each_job_of_a_submit_loop_gets_its_own_values(backend):
    async with aiomr.Pool(workers=2, backend=backend) as pool:
        least, numbers, running = {}, [], []
        for least["n"] in (1, 2, 3):
            numbers[:] = range(10 * least["n"])
            table = aiomr.broadcast(least) if backend == "local" else None
            above = Job(lambda n: [(0, int(n > least["n"]))], Sum())
            scaled = Job(lambda pair, table=table: [(0, pair[1] * (table.value if table else least)["n"])])
            running.append(pool.submit(above | scaled, items(numbers)))
        assert [(await (await each).to_dict())[0] for each in running] == [8, 17 * 2, 26 * 3]


def test_an_inline_job_that_is_waited_for_shares_the_hosts_variables():
    seen = []
    aiomr.run_sync(Job(lambda n: seen.append(n)), items([1, 2]), backend="inline")
    assert seen == [1, 2]


def test_modules_saved_during_a_job_reach_no_task_or_replacement_worker(program):
    rules = """
        import sqlite3, time
        DB = sqlite3.connect(":memory:")
        def mapper(n):
            import late
            time.sleep(0.001)
            yield "old " + late.WORD, DB.execute("select 1").fetchone()[0]
    """
    source = """
        import rules
        async def main():
            async with aiomr.Pool(workers=2) as pool:
                job, crash = aiomr.Job(rules.mapper, aiomr.Sum()), aiomr.faults.Crash(task="map-2")
                running = pool.submit(job, aiomr.items(range(400)), split_size=50, faults=crash)
                for name in ("rules.py", "late.py"):
                    pathlib.Path(name).write_text("not Python at all")
                show(await (await running).to_dict())
        asyncio.run(main())
    """
    assert program(source, rules=rules, late="WORD = 'early'") == {"old early": 400}


def test_an_edit_takes_effect_when_the_host_reloads(program):
    source = """
        import rules
        sys.dont_write_bytecode, seen = True, []
        with aiomr.Pool(workers=1) as pool:
            for step in (lambda: None, lambda: pathlib.Path("rules.py").write_text("def rate(n): yield 0, 100"),
                         lambda: importlib.reload(rules), lambda: os.remove("rules.py")):
                step()
                seen.append(pool.run_sync(aiomr.Job(rules.rate), aiomr.items([0])).to_dict()[0])
        show(seen)
    """
    assert program(source, rules="def rate(n): yield 0, 2") == [2, 2, 100, 100]


def test_values_that_the_host_has_set_arrive_however_they_are_reached(program):
    rules = """
        from shop import config
        STOP = set()
        class Limits:
            most = 0
        def plain(_): return sorted(STOP)
        def dotted(_): return config.LEVEL
        def of_class(_): return Limits.most
        def imported(_):
            from shop.config import LEVEL
            return LEVEL
        def whole(_):
            import shop.config
            return shop.config.LEVEL
        def by_name(_): return getattr(config, "LEV" + "EL"), globals()["Lim" + "its"].most
        def by_text(_): return __import__("importlib").import_module("shop.config").LEVEL
        def through_a_new_module(_):
            import shop.unloaded
            return shop.unloaded.DOUBLE
    """
    source = """
        import rules, shop.config
        rules.STOP.add("the")
        shop.config.LEVEL, rules.Limits.most = 3, 9
        names = "plain dotted of_class imported whole by_name by_text through_a_new_module".split()
        with aiomr.Pool(workers=1) as pool:
            jobs = [aiomr.Job(lambda n, f=getattr(rules, name): [(0, f(n))]) for name in names]
            show([pool.run_sync(job, aiomr.items([0])).to_dict()[0] for job in jobs])
    """
    found = program(
        source, rules=rules, shop__config="LEVEL = 0", shop__unloaded="from .config import LEVEL\nDOUBLE = 2 * LEVEL"
    )
    assert found == [["the"], 3, 9, 3, 3, [3, 9], 3, 6]


def test_modules_that_hold_locks_and_connections_work_and_keep_the_hosts_values(program):
    store = """
        import enum, sqlite3, struct, threading
        print("imported", flush=True)
        LOCK, LOCAL, FACTOR, lazy, given = threading.Lock(), threading.local(), 1, None, None
        class Side(enum.Enum):
            LEFT = 1
        class Store:
            guard = threading.RLock()
            def __init__(self):
                self.db, self.extra, self.ready = sqlite3.connect(":memory:"), {}, threading.Event()
        STORE = Store()
        def connect():
            global lazy
            lazy = lazy or sqlite3.connect(":memory:")
            return lazy
        def locked(_):
            with LOCK, Store.guard:
                LOCAL.x = FACTOR
                return LOCAL.x
        def stored(side, pack=struct.Struct("b")):
            return STORE.db.execute("select 7").fetchone()[0] * FACTOR, STORE.extra, side is Side.LEFT, pack.size
        def lazily(_): return connect().execute("select 8").fetchone()[0]
        def unmade(_): return given.execute("select 9")
    """
    source = """
        import sqlite3, store
        store.FACTOR, store.STORE.extra["a"], store.given = 2, 1, store.connect()
        try:
            first(store.unmade)
        except aiomr.Error as error:
            problem = str(error)
        with aiomr.Pool(workers=1) as pool:
            job = aiomr.Job(lambda side: [(0, store.stored(side))])
            stored = [value for _, value in pool.run_sync(job, aiomr.items([store.Side.LEFT] * 3), split_size=1)]
        lazily = first(store.lazily)
        os.remove("store.py")
        show([first(store.locked), stored, lazily, "store.given is a Connection" in problem])
    """
    assert program(source, store=store) == [2, [[14, {"a": 1}, True, 1]] * 3, 8, True]


KINDS = """
    import abc, collections, contextlib, dataclasses, enum, functools, threading, typing
    import pydantic
    from dataclasses import MISSING

    @functools.lru_cache(maxsize=100)
    def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
    @functools.singledispatch
    def kind(value): return "other"
    @kind.register
    def _(value: int): return "int"
    @contextlib.contextmanager
    def managed(): yield "managed"
    def synchronized(function):
        lock = threading.Lock()
        @functools.wraps(function)
        def wrapper(*arguments):
            with lock: return function(*arguments)
        return wrapper
    @synchronized
    def guarded(): return "guarded"
    def counter():
        count = 0
        def add():
            nonlocal count
            count += 1
        return add, lambda: count
    add, count = counter()

    T, Id = typing.TypeVar("T"), typing.NewType("Id", int)
    class Shape(abc.ABC, typing.Generic[T]):
        named = {}
        def __init_subclass__(cls, *, sides): Shape.named[cls.name] = cls, sides
        @abc.abstractmethod
        def area(self): ...
    class Square(Shape[int], sides=4):
        name = "square"
        def area(self): return super().area() or 4
        @functools.cached_property
        def double(self): return 2 * self.area()
        @functools.cache
        def triple(self): return 3 * self.area()
        @functools.singledispatchmethod
        def scale(self, by): return "any"
        @scale.register
        def _(self, by: str): return "text"
    class Virtual: pass
    Shape.register(Virtual)
    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        x: "Id"
        def name(self): return NAMES[self]
    NAMES = {Point(1): "one"}
    class Planet(float, enum.Enum):
        def __new__(cls, number, mass):
            member = float.__new__(cls, mass)
            member._value_, member.label = number, f"planet {number}"
            return member
        EARTH = 3, 5.9
        TERRA = 3, 5.9
    class Access(enum.Flag):
        READ, WRITE = 1, 2
    class Row(typing.NamedTuple):
        planet: Planet
        def twice(self): return self.planet * 2
    class Order(pydantic.BaseModel):
        planet: Planet
        size: int = 5
    class Only:
        def __reduce__(self): return "ONLY"
    ONLY, NOTHING = Only(), object()

    def everything(given, default=NOTHING):
        add(), add()
        with managed() as word:
            square = Shape.named["square"][0]()
            return [
                fibonacci(30), kind(1), kind(""), word, guarded(), count(), square.double, square.triple(),
                square.scale(""), isinstance(Virtual(), Shape), given[0].name(), given[1] is Planet.TERRA,
                Planet(3).label, Row(given[1]).twice(), given[2] == Access.READ | Access.WRITE, Id(1),
                Order(planet=3).planet is Planet.EARTH, default is NOTHING, type(ONLY).__name__,
                dataclasses.fields(Point)[0].default is MISSING, typing.get_type_hints(Point)["x"] is Id,
            ]
    GIVEN = Point(1), Planet.EARTH, Access(3)
"""
EXPECTED = [832040, "int", "other", "managed", "guarded", 2, 8, 12, "text", True, "one", True, "planet 3", 11.8]
EXPECTED += [True, 1, True, True, "Only", True, True]


@pytest.mark.parametrize("place", ["script", "module", "module without pydantic", "job file"])
def test_cached_decorated_and_unusual_definitions_behave_as_in_the_host(place, program, tmp_path):
    if place == "job file":
        job = "import aiomr, json\njob = aiomr.Job(lambda _: [(0, json.dumps(everything(GIVEN)))])"
        (tmp_path / "job.py").write_text(textwrap.dedent(KINDS) + job)
        done = cli("run", "job.py", "-", cwd=tmp_path, input="line\n")
        assert json.loads(done.stdout[2:] or "null") == EXPECTED, done.stderr
        return
    kinds = KINDS.replace("Order(planet=3).planet", "Planet(3)") if "without" in place else KINDS
    source = """
        with aiomr.Pool(workers=1) as pool:
            job = aiomr.Job(lambda given: [(given[0], everything(given))])
            found = list(pool.run_sync(job, aiomr.items([GIVEN] * 2), split_size=1))
        assert found == [(GIVEN[0], everything(GIVEN))] * 2, found
        show(found[0][1])
    """
    head = textwrap.dedent(kinds) if place == "script" else "from kinds import GIVEN, everything\n"
    assert program(head + textwrap.dedent(source), kinds=kinds) == EXPECTED


def test_a_long_chain_of_calls_travels(program):
    chain = "def f0(n): return n\n" + "".join(f"def f{n + 1}(n): return f{n}(n) + 1\n" for n in range(600))
    assert program("import chain; show(first(chain.f600))", chain=chain) == 600


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_task_can_use_a_multiprocessing_pool(method, program):
    source = f"""
        import dataclasses, multiprocessing, rules
        @dataclasses.dataclass
        class Box:
            size: int
        def boxed(n): return Box(n * rules.FACTOR)
        def work(n):
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                return [box.size for box in pool.map(boxed, range(n))] + pool.map(rules.scaled, [10])
        rules.FACTOR = 3
        show(first(work, 3))
    """
    assert program(source, rules="FACTOR = 1\ndef scaled(n): return n * FACTOR") == [0, 3, 6, 30]


@pytest.mark.parametrize("name", ["signal", "select", "resource", "random", "msgpack"])
def test_a_file_beside_the_job_may_hide_a_module_that_workers_need(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("LEVEL = 3\n")
    (tmp_path / "job.py").write_text("import aiomr\njob = aiomr.Job(lambda line: [(line, 1)], aiomr.Sum())\n")
    assert cli("run", tmp_path / "job.py", "-", input="a\n").stdout == "a\t1\n"


def test_whose_code_it_is_follows_from_how_it_was_installed(program, tmp_path):
    for folder, name in (("my-packages", "mine"), ("vendor", "theirs")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{name}.py").write_text("LEVEL = 0\ndef level(_): return LEVEL")
    (tmp_path / "vendor" / "theirs-1.dist-info").mkdir()
    (tmp_path / "vendor" / "theirs-1.dist-info" / "RECORD").write_text("theirs.py,,\n")
    source = """
        sys.path += ["my-packages", "vendor"]
        import cloudpickle, mine, theirs
        mine.LEVEL = theirs.LEVEL = 1
        show([first(mine.level), first(theirs.level), list(cloudpickle.list_registry_pickle_by_value())])
    """
    assert program(source) == [1, 0, []]


def test_a_module_that_could_not_be_foreseen_is_never_read_in_two_versions(program):
    source = """
        def load(name):
            pathlib.Path(name + ".py").write_text("VALUE = 2")
            return importlib.import_module(name).VALUE
        before = first(lambda name: importlib.import_module(name).VALUE, "plugin")
        try:
            first(load, "plugin")
        except aiomr.Error as error:
            show([before, "plugin.py was saved while the job ran" in str(error)])
    """
    assert program(source, plugin="VALUE = 1") == [1, True]


def test_a_broadcast_of_own_instances_meets_each_jobs_methods_and_values(program):
    source = """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Price:
            cents: int
            def gross(self): return self.cents * TAX
        seen = []
        with aiomr.Pool(workers=1) as pool:
            for padding in (0, 2_000_000):
                prices = aiomr.broadcast(({Price(5): Price(7)}, bytes(padding)))
                for TAX in (1, 2):
                    unnamed = lambda _: [(0, next(iter(prices.value[0])).gross())]
                    named = lambda _: [(0, prices.value[0][Price(5)].gross())]
                    seen += [pool.run_sync(aiomr.Job(f), aiomr.items([0])).to_dict()[0] for f in (unnamed, named)]
        show(seen)
    """
    assert program(source) == [5, 7, 10, 14] * 2


def test_relative_paths_mean_what_they_did_at_submit(program):
    source = """
        async def main():
            home, running = os.getcwd(), []
            async with aiomr.Pool(workers=1) as pool:
                for name in "ab":
                    os.mkdir(name), os.chdir(name), pathlib.Path("in.txt").write_text(name)
                    running.append(pool.submit(aiomr.Job(lambda line: [(line, 1)]), "in.txt", output="out"))
                    os.chdir(home)
                await asyncio.gather(*running)
        asyncio.run(main())
        show([pathlib.Path(name, "out", "part-00000").read_text() for name in "ab"])
    """
    assert program(source) == ["a\t1\n", "b\t1\n"]


# Each is a module, what the host does to it, and what its `probe` must then give in a task.
MODULES = {
    "a pickle's class derives from one that travelled": (
        """
        import pickle
        SCALE = 1
        class Base: pass
        class Model(Base):
            def scale(self): return SCALE
        def probe(_):
            with open("model", "rb") as file:
                return isinstance(model := pickle.load(file), Base) and model.scale()
        """,
        "import pickle; rules.SCALE = 10; pathlib.Path('model').write_bytes(pickle.dumps(rules.Model()))",
        10,
    ),
    "a connection's callback reads a global": (
        """
        import sqlite3
        SCALE, DB = 1, sqlite3.connect(":memory:")
        DB.create_function("scale", 0, lambda: SCALE)
        def probe(_): return DB.execute("select scale()").fetchone()[0]
        """,
        "rules.SCALE = 10",
        10,
    ),
    "a module with a connection is edited after its first job": (
        """
        import sqlite3
        DB = sqlite3.connect(":memory:")
        DB.execute("create view answer as select 'old'")
        def probe(_): return DB.execute("select * from answer").fetchone()[0]
        """,
        "first(rules.probe); (file := pathlib.Path('rules.py')).write_text(file.read_text().replace('old', 'newer'))",
        "old",
    ),
    "an instance is served by its own thread": (
        """
        import threading
        class Doubler:
            def __init__(self):
                self.turn, self.asked, self.factor = threading.Condition(), [], 2
                threading.Thread(target=self.serve, daemon=True).start()
            def serve(self):
                with self.turn:
                    while self.turn.wait_for(lambda: self.asked):
                        self.answer = self.asked.pop() * self.factor
                        self.turn.notify_all()
        DOUBLER = Doubler()
        def probe(_):
            with DOUBLER.turn:
                DOUBLER.asked.append(4), DOUBLER.turn.notify_all(), DOUBLER.turn.wait_for(lambda: not DOUBLER.asked)
                return DOUBLER.answer
        """,
        "rules.DOUBLER.factor = 3",
        12,
    ),
    "objects that pickle cannot load by itself": (
        """
        import threading, types
        class Only:
            one = None
            def __new__(cls):
                cls.one = cls.one or super().__new__(cls)
                return cls.one
        class Config:
            def __init__(self): self.data = {}
            def __getattr__(self, name): return self.data[name]
        ONLY, CONFIG, SPACE = Only(), Config(), types.SimpleNamespace(lock=threading.Lock(), level=0)
        def probe(_): return [Only() is ONLY, CONFIG.level, SPACE.level]
        """,
        "rules.CONFIG.data['level'] = rules.SPACE.level = 5",
        [True, 5, 5],
    ),
    "a dict that caches connections": (
        """
        import sqlite3
        OPEN = {}
        def probe(_):
            if "main" not in OPEN:
                OPEN["main"] = sqlite3.connect(":memory:")
            return OPEN["main"].execute("select 3").fetchone()[0]
        """,
        "rules.probe(0)",
        3,
    ),
    "subclasses, and a global that a query names": (
        """
        import pandas
        LIMIT = 0
        class Base: pass
        class A(Base): pass
        class B(Base): pass
        def probe(_):
            rows = len(pandas.DataFrame({"a": [1, 2, 3]}).query("a > @LIMIT"))
            return [B.__name__, rows, *(each.__name__ for each in Base.__subclasses__())]
        """,
        "rules.LIMIT = 2",
        ["B", 1, "A", "B"],
    ),
}


@pytest.mark.parametrize("case", MODULES)
def test_a_module_behaves_in_a_task_as_in_the_host(case, program):
    rules, change, expected = MODULES[case]
    assert program(f"import rules\n{change}\nshow(first(rules.probe))", rules=rules) == expected
