"""Running a generator's body in a loop of ours must be just like calling it."""

import json
import random
import re
import traceback
import weakref

import pytest

import aiomr
from aiomr.columns import objects
from aiomr.columns.collect import PairCollector, to_column
from aiomr.columns.inlining import inlinable, unbound
from aiomr.columns.keys import Use
from aiomr.columns.purity import is_pure
from aiomr.columns.rewriting import Inlined


class Thing:
    pass


GLOBALS = {"json": json, "re": re, "WORD": re.compile("[0-5]"), "STOP": {"a", ("b", 1)}, "Thing": Thing}
GLOBALS |= {"THINGS": {"deep": [Thing()]}, "helper": lambda n: n}


def define(source):
    exec(compile(source, "user.py", "exec"), namespace := {"shared": {}} | GLOBALS)
    function, instance = unbound(namespace["f"])
    definition = inlinable(function.__code__, source, 1 + len(instance))
    is_inlined = definition and is_pure(function, definition, *instance)
    return namespace["f"], Inlined(function, definition, instance) if is_inlined else None


def function_of(body):
    return "def f(n):\n" + "".join(f"    {line}\n" for line in body.split("\n"))


def outcome(function, inlined, records):
    """The pairs, or the error and its line. The first record sets the shape."""
    collector, blocks = PairCollector("mapper", Use.VALUE), []
    try:
        for start in range(0, len(records), 7):
            some = records[start : start + 7]
            if inlined and collector.has_shape:
                texts = some if type(some[0]) is str else None
                blocks += collector.inlined_pairs(inlined, iter(some), len(some), texts)
            else:
                blocks += collector.pairs(pair for record in some for pair in function(record) or ())
    except Exception as error:
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        lines = [(frame.name, frame.lineno) for frame in frames if frame.filename == "user.py"]
        return type(error), str(error), lines * (not isinstance(error, aiomr.Error))
    return [repr(pair) for block in blocks for pair in zip(*map(objects.to_list, block))]


def agrees(source, records=range(40)):
    """Whether it was inlined; either way, the outcome must be that of calling it."""
    records = list(records)
    assert outcome(*define(source), records) == outcome(define(source)[0], None, records), source
    return define(source)[1] is not None


@pytest.mark.parametrize(
    "body",
    [
        "yield str(n), (n / 2, 1)",
        "for i in range(n * 500):\n    yield i, 1",
        "yield n, 1 if n < 20 else 1.0",
        "yield n, (n,) * (1 + n // 25)",
        "yield (n, 1) if n < 30 else 'ab'",
        "yield n, 1\nif n > 20:\n    yield n, 1, 2",
        "yield n, 'x' * 100_000 * (n % 9)",
        "shared['n'] = n\nyield n, shared\nyield [n, shared]",
        "if n % 3:\n    return\nyield from [(n, i) for i in range(n)]",
        "try:\n    x = 1 / (n % 5)\nexcept ZeroDivisionError:\n    return\nyield n, x",
        "yield n, 1 / (n - 33)",
        "yield n, next(iter(range(n != 33)))",
        "type = len = tuple = n\nyield type, (len, tuple)",
        "yield n, sum(i for i in range(n))",
        "yield n, json.loads(str(n))",
        "for digit in WORD.findall(str(n)):\n    yield re.sub('1', 'a', digit) in STOP, 1",
        "yield (n, 1) if n % 2 else [n, 1]\nyield n, 2",
        "if n % 3:\n    return []\nif n == 30:\n    return None\nreturn [(n, 1), (n, 2.5)]",
        "return [(i, n) for i in range(n + 1)]",
        "i = n\nreturn [(n, j) for n, j in enumerate(range(n + i + 1)) if n % 2 == 0 if j < i + 1]",
        "return [(n, 1), (n, 1 / (n - 33))]",
        "parts = (n, 2)\nyield (*parts,)",
        "while n:\n    n //= 2\n    if n == 3:\n        break\n    yield n, None",
    ],
)
def test_what_is_inlined_gives_the_same(body):
    assert agrees(function_of(body))


def test_a_closure_keeps_its_cells():
    assert agrees("def make(step):\n    def f(n):\n        yield n, n * step\n    return f\nf = make(3)")


@pytest.mark.parametrize(
    "body",
    [
        "if n < 20:\n    x = n\nyield n, x",
        "for x in range(n != 20):\n    pass\nyield n, x",
        "try:\n    x = 1 / (n - 20)\nexcept ZeroDivisionError:\n    pass\nyield n, x",
        "for i in range(5):\n    if i > n % 5:\n        return\n    yield n, i",
        "try:\n    yield n, 1\nfinally:\n    shared[n] = 1",
        "shared[n] = lambda: n\nyield n, shared[max(n - 1, 0)]()",
        "x = yield n, 1\nyield n, x",
        "yield n, len(locals())",
        "return {n: 1}.items()",
        "x = [n, n]\nreturn [(n, x), (n, x.pop())]",
        "held = Thing()\nyield n, 1",
        "yield n, helper(n)",
        "yield n, len(THINGS)",
        "yield n, json.decoder.__name__",
        "yield n, (i for i in ()).gi_running",
        "yield n, [helper for helper in (1,)] + [helper(n)]",
        "if n < 20 and (x := n) > -1:\n    pass\nyield n, x",
    ],
)
def test_what_could_differ_is_called(body):
    assert not agrees(function_of(body))


CLASS = """
class Mapper:
    shared = 2
    fresh = property(lambda self: Thing())
    def __init__(self):
        self.count, self.seen, self.thing, self.__hidden = 0, {{}}, Thing(), 1
    {}
    def __call__(self, n):
        {}
f = Mapper()
"""


@pytest.mark.parametrize(
    ("more", "body", "is_inlined"),
    [
        ("", "self.count += 1; self.seen[n] = n; yield n, (self.count * self.shared, len(self.seen))", True),
        ("", "return [(n, self.count + i) for i in range(2)]", True),
        ("", "yield n, bool(self.thing)", False),
        ("", "yield n, bool(self.fresh)", False),
        ("", "yield n, bool(self)", False),
        ("", "yield n, self.__hidden", False),
        ("", "yield n, self.missing", False),
        ("", "yield n, self.count; self = n", False),
        ("def __setattr__(self, *a): super().__setattr__(*a)", "self.count = n; yield n, 1", False),
    ],
)
def test_a_method_is_inlined_if_it_uses_only_its_plain_attributes(more, body, is_inlined):
    assert agrees(CLASS.format(more, body)) == is_inlined


def test_source_that_has_been_edited_is_not_trusted():
    function, _ = define(function_of("yield n, 1"))
    assert inlinable(function.__code__, function_of("yield n, 2"), 1) is None


def random_block(rng, depth, in_loop):
    def term():
        return rng.choice(["n", "n", "n", "a", "b", "1", "n % 3", "str(n)", "(n, a)", "[n]", "9 // (n % 11 - 9)"])

    def nested(head, loop=in_loop):
        return [head, *(f"    {line}" for line in random_block(rng, depth + 1, loop))]

    lines = []
    for _ in range(rng.randint(1, 3)):
        kinds = ["assign", "yield", "yield", "leave"] + ["if", "else", "for", "try"] * (depth < 2)
        match rng.choice(kinds):
            case "assign":
                lines.append(f"{rng.choice('ab')} = {term()}")
            case "yield":
                lines.append(f"yield {term()}, {term()}")
            case "leave":
                lines.append(f"if n % 4 == 3: {rng.choice(['return', *['break', 'continue'] * in_loop])}")
            case "if" | "else" as kind:
                lines += nested(f"if n < {rng.randrange(40)}:") + (nested("else:") if kind == "else" else [])
            case "for":
                lines += nested(f"for {rng.choice('ab')} in range((n + 1) % 13):", True)
            case "try":
                lines += nested("try:") + nested("except ZeroDivisionError:")
    return lines


def test_random_functions_give_the_same():
    rng = random.Random(0)
    bodies = (
        "\n".join([*["a = n"] * rng.randrange(2), "yield n, n", *random_block(rng, 0, False)]) for _ in range(600)
    )
    assert 100 < sum(agrees(function_of(body)) for body in bodies) < 500


LINES = [" ".join(str(n * at % 13) for at in range(2 + n % 4)) for n in range(40)]
LATE = "if n.startswith('0 9 5 1'):"  # true only of late lines, when the shape has long been set


@pytest.mark.parametrize(
    "body",
    [
        "yield n, 1",
        "for word in n.split():\n    yield word, 1",
        "p = n.split()\nfor two in zip(p, p[1:]):\n    yield two, None",
        "for at, word in enumerate(n.upper().split()):\n    yield (word, at), float(word)",
        "head, _, rest = n.partition(' ')\nyield int(head), (rest[:2], len(rest), f'{head}')",
        *(
            f"p = n.split()\nq = p[:]\n{LATE}\n    {change}\nfor word in p:\n    yield word, 1\nyield p[-1], 1"
            for change in [
                *("p.append(1)", "p[0] = 1", "p += [1]", "p = [1]", "q = p; q.append(1)", "p = q = [0]; q[0] = 1"),
                *("[p][0].append(1)", "[p.append(x) for x in [1]]", "list(map(p.append, [1]))", "*p, q = 1, 2"),
            ]
        ),
        f"t = n.split(), 1\n{LATE}\n    t[0].append(1)\nfor word in t[0]:\n    yield word, 1",
        f"a = b = n.split()\n{LATE}\n    b.append(1)\nfor word in a:\n    yield word, 1",
        f"a = n\nb = n\nfor _ in n:\n    yield a, 1\n    a = b\n    {LATE}\n        b = 1.5",
        f"one = 1\n{LATE}\n    one = True\nyield n, one",
        f"int = float\n{LATE}\n    int = str\nyield n, int(n[0])",
        f"{LATE}\n    n = n.encode()\nyield n.split()[0], 1",
        f"yield n, 1\n{LATE}\n    yield 5, 1\nyield n[0], 1",
    ],
)
def test_checks_are_left_out_only_where_the_type_is_certain(body):
    assert [at for at, line in enumerate(LINES) if line.startswith("0 9 5 1")] == [22, 35]
    assert agrees(function_of(body), LINES)


def test_a_global_that_hides_a_built_in_is_not_taken_for_it():
    assert agrees("float = int\n" + function_of("yield n, float(n[0]) if len(n) < 9 else float(n[0]) or 0.5"), LINES)


@pytest.mark.parametrize("length", [4000, 40_000])
def test_many_pieces_of_a_record_make_blocks_of_bounded_size(length):
    _, inlined = define(function_of("for _ in range(len(n) // 2):\n    yield n[:4000], 1"))
    collector, texts = PairCollector("mapper", Use.KEY), ["a" * length] * (40_000 // length)
    list(collector.pairs([("", 1)] * 5000))
    sizes = [len(keys) for keys, _ in collector.inlined_pairs(inlined, iter(texts), len(texts), texts)]
    assert sum(sizes) == 20_000 and max(sizes) < 1100


JSON = [
    "NaN",
    "-0",
    "-0.0",
    "1e999",
    "1E-999",
    '"\\ud800"',
    "\ud800",
    "9" * 30,
    "9" * 5000,
    '{"a": 1, "a": 2}',
    "01",
    "[1,]",
]
JSON += [
    '"\t"',
    "\ufeff1",
    " 1 ",
    "\x0c1",
    "",
    "1 2",
    "0.1234567890123456789012",
    '"\\u0000"',
    "tru",
    '"\x7f"',
    b"1",
    5,
    None,
]
JSON += ["1".encode("utf-16"), "1.", ".5", "-", "2.2250738585072011e-308", "18446744073709551616", '"\\ud83d\\ude00"']


@pytest.mark.parametrize("text", JSON, ids=range(len(JSON)))
def test_inlined_json_loads_gives_and_raises_the_same(text):
    assert agrees(function_of("yield 1, repr(json.loads(n[0]))"), [("1",)] * 7 + [(text,)])


@pytest.mark.parametrize("skip_bad_records", [0, 1])
@pytest.mark.parametrize("style", ["yields", "returns"])
def test_what_a_mapper_made_is_released_before_its_next_record(pool, style, skip_bad_records):
    class Held:
        pass

    references = []

    def yields(number):
        before = sum(each() is not None for each in references)
        local, yielded = Held(), Held()
        references[:] = weakref.ref(local), weakref.ref(yielded)
        yield before, (type(local).__name__, [yielded])

    mapper = yields if style == "yields" else lambda number: list(yields(number))
    job = aiomr.Job(mapper, aiomr.Count())
    found = pool.run_sync(job, aiomr.items(range(3000)), split_size=3000, skip_bad_records=skip_bad_records)
    assert found.to_dict() == {0: 3000}


def test_pairs_that_mix_tuples_and_lists_make_full_blocks():
    mixed = ((number, 1) if number % 2 else [number, 1] for number in range(20_000))
    blocks = list(PairCollector("mapper", Use.KEY).pairs(mixed))
    assert [key for keys, _ in blocks for key in objects.to_list(keys)] == list(range(20_000))
    assert len(blocks) < 10


def test_rows_of_many_optional_fields_do_not_compile_a_loop_for_each():
    rows = [(0, {f"f{field}": "x" if field == number else None for field in range(60)}) for number in range(100)]
    blocks = list(PairCollector("mapper", Use.KEY).pairs(rows))
    assert [row for _, values in blocks for row in objects.to_list(values)] == [row for _, row in rows]
    assert len(blocks) < 20


def test_tuples_of_many_kinds_do_not_make_an_array_for_each():
    rows = [tuple((None, 1, "a", 2.0)[n * n >> at & 3] for at in range(1 + n % 8)) for n in range(500)]
    column = to_column(rows)
    assert repr(objects.to_list(column)) == repr(rows)
    assert len(column.buffers()) < 100


def test_an_error_far_into_a_file_still_names_its_record_and_line(pool, tmp_path):
    def mapper(line):
        yield "total", int(line)

    (tmp_path / "in").write_text("1\n" * 400_000 + "oops\n1\n")
    with pytest.raises(aiomr.TaskFailed, match=r'in mapper\n +yield "total", int\(line\)') as caught:
        pool.run_sync(aiomr.Job(mapper, aiomr.Sum()), tmp_path / "in", split_size="1MB")
    assert (caught.value.place, caught.value.record) == ("line 400001", "'oops'")
