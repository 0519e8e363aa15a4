"""Join a large CSV file that has NAs to a small table, with no shuffle.

    python examples/broadcast_join.py [FLIGHTS.csv AIRLINES.csv]

Flights have the columns carrier, flight and delay, where the delay of a cancelled flight is NA. Airlines have carrier
and name. The small table is broadcast, so each worker loads it once, and the join is a look-up in a step. A flight
whose carrier is not in the table gets None for its airline.
"""

import csv
import sys
import tempfile
from pathlib import Path

import aiomr

FLIGHTS = "carrier,flight,delay\nNW,12,5\nNW,14,NA\nSK,7,-3\nZZ,1,40\n"
AIRLINES = "carrier,name\nNW,Northwind\nSK,Skylark\n"


def flew(flight):
    return flight["delay"] is not None


def join(flights, airlines):
    with open(airlines, newline="", encoding="utf-8-sig") as file:
        names = aiomr.broadcast({row["carrier"]: row["name"] for row in csv.DictReader(file)})

    def with_airline(flight):
        return flight | {"airline": names.value.get(flight["carrier"])}

    source = aiomr.csv(flights, null_values=["NA"], types={"flight": int, "delay": int})
    for row in aiomr.run_sync(aiomr.Filter(flew) | aiomr.Map(with_airline), source):
        print(row)


if __name__ == "__main__":
    if len(sys.argv) not in (1, 3):
        sys.exit("give two files: FLIGHTS.csv AIRLINES.csv")
    if sys.argv[1:]:
        join(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "flights.csv").write_text(FLIGHTS)
            Path(folder, "airlines.csv").write_text(AIRLINES)
            join(Path(folder, "flights.csv"), Path(folder, "airlines.csv"))
