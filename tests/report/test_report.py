"""The job tracker's page, as markup and as Chromium lays it out."""

import asyncio
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import time
from collections import Counter
from xml.etree import ElementTree

import pytest
from support.helpers import WORDCOUNT, pairs, words

import aiomr
from aiomr.faults import Crash, SlowAttempt
from aiomr.history import Attempt, History, Skipped
from aiomr.lab.model import Node, Work
from aiomr.report.data import hottest_keys
from aiomr.report.figures import duration
from aiomr.report.lanes import lanes_of
from aiomr.report.markup import Html, escape, tag

HOSTILE = """"'></title></style></svg><img src=x onerror="document.title='run'"><script>document.title='run'</script>"""


def parsed(markup):
    """As XML, which is stricter than a browser: every tag must be closed, and every & and < escaped."""
    return ElementTree.fromstring(re.sub(r"<!doctype html>|<(meta|input) [^>]*>|(?s:<style>.*?</style>)", "", markup))


def page_of(history):
    return parsed(aiomr.Report(history).html)


def text_of(element):
    return "".join(element.itertext())


def section(page, title):
    return page.find(f".//section[h3='{title}']")


def rows(page, title):
    return [[text_of(cell) for cell in row] for row in section(page, title).findall(".//tbody/tr")]


def bar_styles(page):
    return Counter(bar.get("class").split()[0] for bar in section(page, "Timeline").iter("rect"))


def simulated(tasks, workers, share):
    rng = random.Random(3)
    faults = [Crash(probability=share), SlowAttempt(probability=share)]
    return aiomr.simulate([rng.uniform(0.5, 2) for _ in range(tasks)], [2] * workers, workers=workers, faults=faults)


@pytest.fixture(scope="module")
def eventful():
    """A job with a failure, a backup and a split."""
    faults = [Crash(task="map-0"), SlowAttempt(task="map-2")]
    history = aiomr.simulate([2, 2, 2, 2, 2, Work(20, size=640 << 20)], [1, 1], workers=4, faults=faults)
    assert history.stats.retries and history.stats.backups and history.stats.splits
    return history


@pytest.fixture(scope="module")
def hostile():
    """Markup in every string that a history holds."""
    attempt = Attempt(0, HOSTILE, "map", 0, "backup", 0, HOSTILE, 0.0, 1.0, "committed", HOSTILE, HOSTILE, size=1)
    attempt.counters, attempt.hot_keys, attempt.figures = {HOSTILE: 1}, {HOSTILE: 2}, {f"seconds.{HOSTILE}": 1}
    attempt.skipped = [Skipped(HOSTILE, HOSTILE, HOSTILE, HOSTILE + "\x1b[2J\udc80\0")]
    other = Attempt(1, HOSTILE, HOSTILE, 0, HOSTILE, 1, "other", 0.0, 1.0, HOSTILE)
    return History(HOSTILE, HOSTILE, 1.0, HOSTILE, 2, attempts=[attempt, other], earlier=[History(HOSTILE)])


def test_markup_escapes_all_but_itself():
    built = tag("p", "a<b", [tag("i", 1, None), Html("&nbsp;")], class_='"', data_x=0.126, hidden=None)
    assert built == '<p class="&quot;" data-x="0.13">a&lt;b<i>1</i>&nbsp;</p>'
    assert escape(built) == built
    assert escape(built + "<").startswith("&lt;p")


def test_a_real_job_shows_its_own_figures(pool, tmp_path):
    def counted(line):
        aiomr.increment("lines")
        return words(line)

    (tmp_path / "input").write_text("hot hot hot cold\n" * 1000)
    job = aiomr.Job(counted, aiomr.identity, partitioner=lambda key, _: int(key == "hot"))
    result = pool.run_sync(job, tmp_path / "input", partitions=2, split_size=5000, speculation=False)
    assert result.report(tmp_path / "job.html").history is result.history

    page = parsed((tmp_path / "job.html").read_text("utf-8"))
    assert text_of(page.find(".//header")) == "counted -> identitysucceeded"
    assert bar_styles(page) == {"map": result.stats.map_tasks, "reduce": 2}
    assert rows(page, "Records and bytes")[0][:4] == ["map", "1,000", "17 kB", "4,000"]
    assert [row[:2] for row in rows(page, "Hottest keys")] == [["'hot'", "3,000"], ["'cold'", "1,000"]]
    assert "number 1, has 3,000 values: 1.50× the mean" in text_of(section(page, "Partitions"))
    assert rows(page, "Counters") == [["lines", "1,000"]]


@pytest.mark.parametrize("reducer", [aiomr.identity, aiomr.Sum(), aiomr.Median(), aiomr.Top(3)])
def test_the_hottest_keys_are_found_and_never_overstated(small_pool, reducer):
    keys = random.Random(1).choices(range(300), [1 / rank**1.2 for rank in range(1, 301)], k=30_000)
    result = small_pool.run_sync(aiomr.Job(pairs, reducer), aiomr.items([(key, 1) for key in keys]))
    found, truth = hottest_keys(result.history), Counter(map(repr, keys))
    assert found <= truth
    assert [key for key, _ in found.most_common(3)] == ["0", "1", "2"]


def test_values_that_are_combined_again_and_again_count_once(small_pool):
    result = small_pool.run_sync(aiomr.Job(lambda n: [(n % 3, n)], aiomr.Top(20)), aiomr.items(range(30_000)))
    assert hottest_keys(result.history) == {"0": 10_000, "1": 10_000, "2": 10_000}


def test_a_failed_job_has_a_page(pool):
    with pytest.raises(aiomr.TaskFailed) as raised:
        pool.run_sync(WORDCOUNT | aiomr.Job(lambda pair: 1 / 0), aiomr.items(["a"]), partitions=1)
    page = page_of(raised.value.history)
    assert "ZeroDivisionError" in page.find(".//pre").text
    assert [row[1:3] for row in rows(page, "Pipeline")] == [["words -> Sum", "succeeded"], ["<lambda>", "failed"]]
    assert len(page.findall(".//section[h3='Timeline']")) == 2
    assert {(row[2], row[4]) for row in rows(page, "Backups, splits and failures")} == {("failed", "never finished")}


def test_a_pipeline_says_which_job_counted_and_skipped_and_which_never_started(pool):
    def parse(text):
        aiomr.increment("seen")
        yield int(text), 1

    def fail(pair):
        raise ValueError(pair)

    pipeline = aiomr.Job(parse, aiomr.Sum()) | aiomr.Job(fail, aiomr.Sum()) | aiomr.Job(pairs, aiomr.Sum())
    with pytest.raises(aiomr.TaskFailed) as raised:
        pool.run_sync(pipeline, aiomr.items(["1", "x"]), skip_bad_records=1)
    page = page_of(raised.value.history)
    assert [row[2] for row in rows(page, "Pipeline")] == ["succeeded", "failed", "not started"]
    assert rows(page, "Skipped records")[0][0] == "1: parse -> Sum"
    assert [each.text for each in section(page, "Counters").iter("th")] == ["Counter", "1: parse -> Sum", "Total"]


def test_a_stuck_job_goes_on_ageing_and_its_task_looks_unfinished():
    async def watch():
        async with aiomr.Pool(workers=1) as pool:
            running = pool.submit(aiomr.Job(lambda _: time.sleep(60)), aiomr.items([1]), speculation=False)
            async for _ in running.progress(0.02):
                if running.history.attempts and running.history.as_of > running.history.attempts[0].started + 0.2:
                    page, seconds = page_of(running.history), running.history.as_of
                    running.cancel()
                    return page, seconds

    page, seconds = asyncio.run(watch())
    assert f"{duration(seconds)}elapsed" in text_of(page)
    assert bar_styles(page) == {"running": 1}
    assert section(page, "Progress against the median").find(".//polyline[@class='running']") is not None


def test_a_slow_node_is_named_and_lost_output_is_dated_when_its_node_left():
    cluster = [Node(workers=2, speed=0.1 if number == 37 else 1) for number in range(60)]
    cluster[5] = Node(workers=2, leaves=2.5)
    history = aiomr.simulate([1] * 600, [1] * 4, nodes=cluster)
    page = page_of(history)
    assert rows(page, "Nodes")[0][0] == "node-37"
    assert "Under half of it: node-37." in text_of(section(page, "Nodes"))
    lost = [row[0] for row in rows(page, "Backups, splits and failures") if row[2] == "lost"]
    assert len(lost) == 4
    assert all(float(at.removesuffix(" s")) == pytest.approx(2.5, abs=0.2) for at in lost)


def test_jobs_with_little_to_show_have_pages(pool, tmp_path):
    with pytest.raises(aiomr.InputNotFound) as raised:
        pool.run_sync(WORDCOUNT, tmp_path / "absent")
    assert "No task was started" in text_of(page_of(raised.value.history))
    assert "succeeded" in text_of(page_of(pool.run_sync(WORDCOUNT, aiomr.items([])).history))
    just_begun = History(attempts=[Attempt(0, "map-0", "map", 0, "first", 0, "local", 0.0)])
    assert bar_styles(page_of(just_begun)) == {"running": 1}


def test_wrong_arguments_are_explained(tmp_path):
    with pytest.raises(aiomr.UsageError, match="never started"):
        aiomr.Report(None)
    with pytest.raises(aiomr.OutputError, match="absent"):
        aiomr.Report(History()).save(tmp_path / "absent" / "job.html")


def test_backups_splits_and_failures_are_drawn_and_explained(eventful):
    page = page_of(eventful)
    assert "simulated" in text_of(page.find(".//header"))
    assert bar_styles(page).keys() == {"map", "reduce", "backup", "split", "failed", "killed"}
    assert bar_styles(page).total() == len(eventful.attempts)
    listed = {(task, what, why) for _, task, what, why, _ in rows(page, "Backups, splits and failures")}
    launched = {
        (each.task, each.origin, each.reason) for each in eventful.attempts if each.origin in ("backup", "split")
    }
    assert listed == launched | {("map-0", "failed", eventful.attempts[0].error)}


def test_a_straggler_lies_below_the_median(eventful):
    def slope(style):
        line = section(page_of(eventful), "Progress against the median").find(f".//polyline[@class='{style}']")
        x, y = map(int, line.get("points").split()[-1].split(","))
        return (1000 - y) / x

    assert slope("killed") == pytest.approx(0.05 * slope("median"), rel=0.3)
    assert slope("backup") == pytest.approx(slope("median"), rel=0.1)


def test_replacements_share_lanes_and_nothing_overlaps():
    history = simulated(300, 6, 0.1)
    lanes = lanes_of(history)
    assert len({attempt.worker for attempt in history.attempts}) > 30
    assert 6 <= len(lanes) <= 7
    assert sorted(attempt.id for lane in lanes for attempt in lane.attempts) == [each.id for each in history.attempts]
    assert max(Counter(worker for lane in lanes for worker in lane.workers).values()) == 1
    for lane in lanes:
        assert all(first.ended <= second.started for first, second in itertools.pairwise(lane.attempts))


def test_the_largest_simulation_gives_a_small_page_that_hides_no_backup():
    attempts = [
        Attempt(number, f"map-{number}", "map", 0, "first", number % 1000, "local", number // 1000, size=9)
        for number in range(100_000)
    ]
    for attempt in attempts:
        attempt.ended, attempt.outcome = attempt.started + 1, "committed"
    for attempt in attempts[::333]:
        attempt.origin, attempt.reason = "backup", f"reason {attempt.id}"
    markup = aiomr.Report(History("large", "succeeded", 100, workers=1000, attempts=attempts)).html
    page = parsed(markup)
    assert len(markup) < 2_000_000
    assert bar_styles(page)["backup"] == 301
    assert [row[3] for row in rows(page, "Backups, splits and failures")] == [each.reason for each in attempts[::333]]
    shared = re.findall(r"(\d+) attempts, map", markup)
    assert sum(map(int, shared)) + bar_styles(page).total() - len(shared) == 100_000


def test_users_text_stays_text(hostile, tmp_path):
    aiomr.Report(hostile).save(tmp_path / "job.html")
    page = parsed((tmp_path / "job.html").read_text("utf-8"))
    assert not {"img", "script"} & {element.tag for element in page.iter()}
    assert rows(page, "Counters") == [[HOSTILE, "1", "1"]]
    assert rows(page, "Skipped records")[0][3] == HOSTILE + r"\x1b[2J\udc80\x00"


def test_a_result_previews_its_first_pairs(pool, tmp_path):
    source = aiomr.items([("<b>", number) for number in range(25)])
    with pool.run_sync(aiomr.Job(pairs), source) as result:
        preview = parsed(result._repr_html_())
        assert rows(preview, "First 10 pairs") == [["'<b>'", str(number)] for number in range(10)]
        assert "25 pairs" in text_of(preview)
    assert "25 pairs (closed)" in text_of(parsed(result._repr_html_()))
    written = pool.run_sync(aiomr.Job(pairs), source, output=tmp_path / "out")
    assert f"25 pairs in {tmp_path / 'out'}" in text_of(parsed(written._repr_html_()))


# In a browser


def in_chromium(path):
    """The document once it has loaded."""
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={path.parent / 'profile'}"]
    flags += ["--window-size=1200,900", "--dump-dom", *["--no-sandbox"] * (os.geteuid() == 0)]
    return subprocess.run([program, *flags, path.as_uri()], capture_output=True, text=True, timeout=100).stdout


def test_chromium_keeps_the_saved_page_from_running_anything(eventful, tmp_path):
    aiomr.Report(eventful).save(tmp_path / "job.html")
    markup = (tmp_path / "job.html").read_text("utf-8")
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", markup)
    (tmp_path / "job.html").write_text(markup.replace("</body>", "<script>document.body.remove()</script>"), "utf-8")
    assert "killed by speculation" in in_chromium(tmp_path / "job.html")


MEASURE = """
<style>svg { max-width: 100%; height: auto }  /* as JupyterLab has it */</style>
<script>
const box = element => element.getBoundingClientRect();
const shown = (report, query) => [...report.querySelectorAll(query)].map(box).filter(each => each.width);
const measure = report => ({
  chart: box(report.querySelector(".scroll > svg")), bars: shown(report, ".scroll rect"),
  ticks: shown(report, ".axis text"), names: shown(report, ".lanes div"),
});
const [small, large] = document.querySelectorAll(".aiomr");
const found = {small: measure(small), large: measure(large)};
found.colours = Object.fromEntries(
  [...small.querySelectorAll(".scroll rect")].map(bar => [bar.classList[0], getComputedStyle(bar).fill]));
large.querySelector("[value='16']").click();
found.zoomed = measure(large);
const view = large.querySelector(".scroll");
const middle = () => (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
view.scrollLeft = 0.6 * view.scrollWidth;
found.middles = [middle(), ...[4, 16].map(zoom => (large.querySelector(`[value='${zoom}']`).click(), middle()))];
const failed = getComputedStyle(small.querySelector("rect.failed"));
found.outlined = failed.stroke != failed.fill;
found.bystander = measure(small);
found.overflows = document.documentElement.scrollWidth > innerWidth;
found.injected = document.images.length + document.scripts.length - 1 + document.title.length;
document.body.textContent = JSON.stringify(found);
</script>
"""


def test_chromium_lays_out_reports_side_by_side_as_in_a_notebook(eventful, hostile, tmp_path):
    large = simulated(10_000, 16, 0.003)
    inline = "".join(aiomr.Report(history)._repr_html_() for history in (eventful, large, hostile))
    (tmp_path / "notebook.html").write_text(f"<!doctype html><meta charset=utf-8>{inline}{MEASURE}", "utf-8")
    found = json.loads(re.search("<body>(.*?)\\s*</body>", in_chromium(tmp_path / "notebook.html"), re.S)[1])

    assert not found["injected"]
    assert not found["overflows"]
    assert found["outlined"]
    assert found["middles"] == pytest.approx([0.63] * 3, abs=0.01)
    assert len(set(found["colours"].values())) == len(found["colours"]) == 6
    assert len(found["large"]["bars"]) == len(large.attempts)
    for view in (found["small"], found["large"], found["zoomed"]):
        chart = view["chart"]
        assert all(chart["left"] - 2 <= bar["left"] and bar["right"] <= chart["right"] + 2 for bar in view["bars"])
        assert all(bar["height"] >= 10 and bar["bottom"] <= chart["bottom"] for bar in view["bars"])
        assert len(view["ticks"]) >= 4
        assert all(first["right"] < second["left"] for first, second in itertools.pairwise(view["ticks"]))
        middles = {round(bar["top"] + bar["height"] / 2) for bar in view["bars"]}
        assert all(any(name["top"] < middle < name["bottom"] for middle in middles) for name in view["names"])
    assert found["zoomed"]["chart"]["width"] == pytest.approx(16 * found["large"]["chart"]["width"], rel=0.01)
    assert found["bystander"]["chart"] == found["small"]["chart"]


def test_a_split_partition_is_one_column_and_its_cost_is_named():
    history = aiomr.simulate([0.1], [8, 1, 1, 1], workers=4)

    page = page_of(history)

    partitions, pieces = section(page, "Partitions"), history.stats.splits + 1
    assert pieces > 1 and [bar.get("height") for bar in partitions.iter("rect")] == ["100.000%"] * 4
    assert re.search(rf"The slowest, number 0, took 8[.\d]* s over {pieces} tasks", text_of(partitions))
    assert "reduce median 67M/s" in text_of(section(page, "Progress against the median")), "the rate of its peers"
    tips = [tip.text for tip in section(page, "Timeline").iter("title") if " split: " in tip.text]
    assert len(tips) == pieces - 1 and all("partition 0" in tip for tip in tips)


def test_slices_are_counted_and_have_the_colour_of_their_stage():
    page = page_of(aiomr.simulate([150], workers=1, heartbeat=1))

    assert "2slices" in text_of(page) and bar_styles(page) == {"map": 3}
    assert [each.get("class") for each in section(page, "Backups, splits and failures").iter("i")] == ["map"] * 2
