"""What a notebook's user does, in a real kernel."""

import os
import re
import textwrap
from dataclasses import dataclass, field

import psutil
import pytest
from jupyter_client.manager import KernelManager
from support.helpers import ENV, eventually


@dataclass
class Cell:
    """The messages that one cell has caused so far."""

    messages: list = field(default_factory=list)

    def of(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def value(self):
        return self.of("execute_result")[0]["data"]

    @property
    def printed(self):
        return "".join(content["text"] for content in self.of("stream"))

    @property
    def is_done(self):
        return {"execution_state": "idle"} in self.of("status")

    @property
    def traceback(self):
        return re.sub(
            r"\x1b\[[\d;]*m", "", "\n".join(line for error in self.of("error") for line in error["traceback"])
        )


class Notebook:
    def __init__(self, manager, client, folder):
        self.manager, self.client, self.folder = manager, client, folder
        self._cells = {}

    def start(self, source):
        return self._cells.setdefault(self.client.execute(textwrap.dedent(source), stop_on_error=False), Cell())

    def wait(self, condition):
        while not condition():
            message = self.client.get_iopub_msg(timeout=60)
            self._cells.get(message["parent_header"].get("msg_id"), Cell()).messages.append(message)

    def attempt(self, source):
        cell = self.start(source)
        self.wait(lambda: cell.is_done)
        return cell

    def run(self, source):
        cell = self.attempt(source)
        assert not cell.traceback, cell.traceback
        return cell

    def text(self, source):
        return self.run(source).value["text/plain"]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """Its first cell makes two pools, which every later cell uses: `pool` to await, and `blocking` for run_sync."""
    folder = tmp_path_factory.mktemp("notebook")
    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    # The kernel behaves differently if it finds itself under pytest, and a user's Python writes .pyc files.
    env = {name: value for name, value in ENV.items() if name not in ("PYTEST_CURRENT_TEST", "PYTHONDONTWRITEBYTECODE")}
    manager.start_kernel(cwd=folder, env=env | {"IPYTHONDIR": str(folder / "ipython")})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        opened = Notebook(manager, client, folder)
        opened.run("""
            import importlib, os, pathlib, sys, time
            import aiomr

            pool = await aiomr.Pool(workers=1)
            blocking = aiomr.Pool(workers=1).__enter__()
            wordcount = aiomr.Job(lambda line: [(word, 1) for word in line.split()], aiomr.Sum())
            lines = aiomr.items(["a b", "b c"])

            async def first(mapper):
                return list(await pool.run(aiomr.Job(mapper), aiomr.items([3])))[0][1]
        """)
        yield opened
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


POOLED = ["await pool.run", "blocking.run_sync"]
WAYS = ["await aiomr.run", "aiomr.run_sync", *POOLED]


def call(way, arguments):
    return f"{way}({arguments}{', workers=1' * (way not in POOLED)})"


@pytest.mark.parametrize("way", WAYS)
def test_a_job_runs(notebook, way):
    assert notebook.text(f"dict({call(way, 'wordcount, lines')})") == "{'a': 1, 'b': 2, 'c': 1}"


def test_a_job_goes_on_between_cells(notebook):
    notebook.run("running = pool.submit(wordcount, lines)")
    eventually(lambda: notebook.text("running.done()") == "True")
    assert notebook.text("await (await running).to_dict()") == "{'a': 1, 'b': 2, 'c': 1}"


@pytest.mark.parametrize("way", WAYS)
def test_interrupting_the_kernel_cancels_the_job(notebook, way, tmp_path):
    mark = tmp_path / "worker"
    cell = notebook.start(f"""
        def stuck(line):
            os.symlink(f"{{os.getpid()}} {{aiomr.context().folder}}", {str(mark)!r})
            time.sleep(600)

        {call(way, "aiomr.Job(stuck), aiomr.items([1]), progress=True")}
    """)
    eventually(mark.is_symlink)
    worker, scratch = os.readlink(mark).split(" ", 1)
    assert os.path.isdir(scratch)

    notebook.manager.interrupt_kernel()
    notebook.wait(lambda: cell.is_done)

    assert re.search("KeyboardInterrupt|CancelledError", cell.traceback)
    eventually(lambda: not psutil.pid_exists(int(worker)) and not os.path.exists(scratch))
    assert cell.of("update_display_data")[-1]["data"]["text/plain"].endswith("stopped")
    if way in POOLED:
        assert notebook.text(f"len(list({call(way, 'wordcount, lines')}))") == "3"


def test_classes_from_cells_come_back_as_themselves_also_once_redefined(notebook):
    classes = """
        import collections, dataclasses, enum

        class Suit(enum.Enum):
            HEARTS = 1

        Span = collections.namedtuple("Span", "low high")

        @dataclasses.dataclass(frozen=True)
        class Card:
            rank: int

            def worth(self):
                return self.rank * {factor} + bonus

        def deal(rank):
            yield Card(rank), (Suit.HEARTS, Span(0, Card(rank).worth()))
    """
    for factor in (10, 20):
        notebook.run(classes.format(factor=factor))
        notebook.run("bonus = 0; result = await pool.run(aiomr.Job(deal, aiomr.identity), aiomr.items([3]))")
        notebook.run(f"""
            [(card, (suit, span))] = result
            assert type(card) is Card and suit is Suit.HEARTS and type(span) is Span
            assert span.high == 3 * {factor}
            bonus = 1
            assert card.worth() == 3 * {factor} + 1, "the class no longer sees the notebook's variables"
        """)


def test_a_result_keeps_the_classes_that_it_was_made_with(notebook):
    notebook.run("class Box: pass\nOld = Box\nboxed = await pool.run(aiomr.Job(lambda n: [(n, Box())]), lines)")
    notebook.run("class Box: pass")
    assert notebook.text("{type(box) for _, box in boxed} == {Old}") == "True"


def test_warm_workers_run_a_module_as_it_has_been_edited(notebook):
    (notebook.folder / "rates.py").write_text("RATE = 2\n")
    (notebook.folder / "pricing.py").write_text(
        "from rates import RATE\ndef price(n): yield os.getpid(), n * RATE\nimport os"
    )
    notebook.run("import pricing, rates; job = lambda: pool.run(aiomr.Job(pricing.price), aiomr.items([3]))")
    notebook.run("[(worker, price)] = await job(); assert price == 6")

    (notebook.folder / "rates.py").write_text("RATE = 100\n")
    notebook.run("importlib.reload(rates); importlib.reload(pricing)")

    notebook.run("assert list(await job()) == [(worker, 300)]")


def test_an_edit_made_while_a_task_runs_is_seen_by_the_next_job(notebook):
    (notebook.folder / "late.py").write_text("VALUE = 1\n")
    notebook.run("""
        def read_then_edit(n):
            import late
            pathlib.Path(late.__file__).write_text("VALUE = 22")
            yield n, late.VALUE
    """)
    assert notebook.text("[await first(read_then_edit) for _ in range(2)]") == "[1, 22]"


def test_workers_follow_the_working_folder_and_the_path(notebook, tmp_path):
    for name in ("north", "south"):
        (tmp_path / name / "lib").mkdir(parents=True)
        (tmp_path / name / "note.txt").write_text(f"note of the {name}")
        (tmp_path / name / "lib" / "region.py").write_text(f"NAME = {name!r}")
        found = notebook.text(f"""
            os.chdir({str(tmp_path / name)!r})
            sys.path.insert(0, os.path.abspath("lib"))
            try:
                found = await first(lambda n: [(n, (open("note.txt").read(), __import__("region").NAME))])
            finally:
                os.chdir({str(notebook.folder)!r})
                del sys.path[0]
            found
        """)
        assert found == repr((f"note of the {name}", name))


@pytest.mark.parametrize("way", POOLED)
def test_a_traceback_shows_the_source_of_the_cell(notebook, way):
    notebook.run("def ratio(n):\n    yield n, 100 / (n - 3)  # the culprit")
    cell = notebook.attempt(call(way, "aiomr.Job(ratio), aiomr.items([1, 3])"))
    [error] = cell.of("error")
    assert error["ename"] == "TaskFailed"
    assert "ZeroDivisionError" in error["evalue"]
    assert "yield n, 100 / (n - 3)  # the culprit" in error["evalue"]
    assert "100 / (n - 3)" in cell.traceback.split("The above exception")[0]


@pytest.mark.parametrize("way", POOLED)
def test_what_a_mapper_prints_reaches_its_cell(notebook, way):
    cell = notebook.run(f"""
        def chatty(n):
            print("printed", n)
            os.write(2, b"written\\n")

        _ = {call(way, "aiomr.Job(chatty), aiomr.items([7])")}
    """)
    notebook.wait(lambda: "written" in cell.printed)
    assert cell.printed == "printed 7\nwritten\n"


@pytest.mark.parametrize("way", POOLED)
def test_progress_is_one_output_that_is_updated_while_the_job_runs(notebook, way, tmp_path):
    gate = tmp_path / "gate"
    cell = notebook.start(f"""
        def waits(n):
            while n == 1 and not os.path.exists({str(gate)!r}):
                time.sleep(0.01)

        waits.__name__ = "<b>waits"
        _ = {call(way, "aiomr.Job(waits), aiomr.items([0, 1]), split_size=1, speculation=False, progress=True")}
    """)
    notebook.wait(lambda: any("1/2 tasks" in each["data"]["text/plain"] for each in cell.of("update_display_data")))
    gate.touch()
    notebook.wait(lambda: cell.is_done)

    [shown], last = cell.of("display_data"), cell.of("update_display_data")[-1]
    assert last["transient"] == shown["transient"]
    assert "100%  done  2/2 tasks" in last["data"]["text/plain"]
    assert "&lt;b&gt;waits" in last["data"]["text/html"]


def test_a_result_and_its_report_show_themselves(notebook):
    preview = notebook.run("result = await pool.run(wordcount, lines); result").value
    assert "('a', 1), ('b', 2), ('c', 1)" in preview["text/plain"]
    assert "3 pairs" in preview["text/html"]
    assert "Records and bytes" in preview["text/html"]
    assert "Timeline" in notebook.run("result.report()").value["text/html"]


@pytest.mark.parametrize("way", ["await aiomr.run", "aiomr.run_sync"])
def test_debug_shows_the_failing_function(notebook, way):
    notebook.run("def fails(line):\n    secret = line.upper()\n    raise ValueError")
    assert "TaskFailed" in notebook.attempt(f"{way}(aiomr.Map(fails), lines, backend='inline')").traceback
    cell = notebook.start("%debug")
    for command in ("p secret", "q"):
        notebook.client.get_stdin_msg(timeout=60)
        notebook.client.input(command)
    notebook.wait(lambda: cell.is_done)
    assert "'A B'" in cell.printed
