"""DuckDB: the same answers from SQL, in native code."""

from contextlib import contextmanager

import duckdb

from benchmarks.workloads import SESSION_GAP


def quoted(path):
    """A literal, because binding a parameter would have DuckDB import pandas."""
    return "'{}'".format(str(path).replace("'", "''"))


def query(name, source):
    def table(delimiter, columns):
        options = "header = false, quote = '', escape = '', auto_detect = false"
        return f"read_csv({quoted(source)}, delim = '{delimiter}', columns = {columns}, {options})"

    tokens = "(SELECT string_split(line, ' ') AS t FROM {})".format(table("\t", {"line": "TEXT"}))
    readings = table(";", {"station": "TEXT", "degrees": "DOUBLE"})
    events = f"read_ndjson({quoted(source)}, columns = {{'user': 'TEXT', 'ts': 'BIGINT'}})"
    return {
        "wordcount": f"SELECT word, count(*) FROM (SELECT unnest(t) AS word FROM {tokens}) WHERE word <> '' GROUP BY 1",
        "bigrams": f"""
            WITH words AS (SELECT list_filter(t, lambda word: word <> '') AS t FROM {tokens})
            SELECT one || ' ' || two, count(*) FROM (SELECT unnest(t[:-2]) AS one, unnest(t[2:]) AS two FROM words)
            GROUP BY one, two""",
        "mean": f"SELECT station, avg(degrees) FROM {readings} GROUP BY 1",
        "median": f"SELECT station, median(degrees) FROM {readings} GROUP BY 1",
        "sort": "SELECT * FROM {} ORDER BY key".format(table("\t", {"key": "TEXT", "rest": "TEXT"})),
        "sessions": f"""
            WITH gaps AS (SELECT "user", ts - lag(ts) OVER (PARTITION BY "user" ORDER BY ts) AS gap FROM {events})
            SELECT "user", 1 + count(*) FILTER (gap > {SESSION_GAP}) FROM gaps GROUP BY 1""",
    }[name]


@contextmanager
def started(workers):
    def run(name, source, output):
        target = quoted(output / "part-0")
        database.execute(
            f"COPY ({query(name, source)}) TO {target} (FORMAT csv, DELIMITER '\t', HEADER false, QUOTE '')"
        )

    offline = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false"}
    with duckdb.connect(config={"threads": str(workers), **offline}) as database:
        database.execute("SET enable_progress_bar = false")
        yield run
