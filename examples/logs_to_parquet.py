"""Turn logs with stack traces into a Parquet table that is partitioned by day.

    python examples/logs_to_parquet.py [OUTPUT INPUT...]

An entry begins with a line such as "2026-03-01 09:15:02 ERROR payment failed", and runs on to the next such line, so
a stack trace stays with its entry. The steps run in one pass, with no shuffle. In the shell, the same job is:

    aiomr run examples/logs_to_parquet.py INPUT... --record-start '[0-9]{4}-[0-9]{2}-[0-9]{2} ' \\
        -o OUTPUT --output-format parquet --partition-by day
"""

import re
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import aiomr

SAMPLE = """\
2026-03-01 09:15:00 INFO started
2026-03-01 09:15:02 ERROR payment failed
Traceback (most recent call last):
  File "pay.py", line 12, in charge
TimeoutError: the bank did not answer
2026-03-02 00:00:01 DEBUG tick
2026-03-02 07:30:00 WARNING disk is 91% full
"""
START = r"[0-9]{4}-[0-9]{2}-[0-9]{2} "
ENTRY = re.compile(rf"({START}\S+) (\w+) ?(.*)\n?((?s:.*))")


def parse(entry):
    if not (match := ENTRY.match(entry)):  # such as the end of an entry whose start was rotated away
        aiomr.increment("unparsed entries")
        return
    stamp, level, message, trace = match.groups()
    time = datetime.fromisoformat(stamp)
    yield {"day": stamp[:10], "time": time, "level": level, "message": message, "trace": trace or None}


def matters(row):
    return row["level"] != "DEBUG"


job = aiomr.FlatMap(parse) | aiomr.Filter(matters)


def convert(output, *inputs):
    aiomr.run_sync(job, aiomr.text(inputs, record_start=START), output=aiomr.parquet(output, partition_by=["day"]))
    for part in sorted(Path(output).glob("day=*/*.parquet")):
        print(part.relative_to(output))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        sys.exit("give a new folder, and then the logs: OUTPUT INPUT...")
    if sys.argv[1:]:
        convert(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "app.log").write_text(SAMPLE)
            convert(Path(folder, "table"), Path(folder, "app.log"))
