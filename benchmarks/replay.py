"""How closely `simulate(history)` matches real runs of a sleeping job: `python -m benchmarks.replay`."""

import time

import aiomr
from aiomr import faults

EVEN, SKEWED = [0.01] * 400, [0.04] * 50 + [0.005] * 350
CASES = {
    "healthy": (EVEN, {}),
    "skewed": (SKEWED, {}),
    "skewed, no speculation": (SKEWED, {"speculation": False}),
    "slow worker": (EVEN, {"faults": faults.SlowWorker(task="map-0", speed=0.1)}),
    "stall": (EVEN, {"faults": faults.Stall(task="map-5", at=0.5)}),
    "crash": (EVEN, {"faults": faults.Crash(task="map-6")}),
}
# What each of 240 keys costs its reducer. The first 60 make up one of the four partitions.
REDUCE_CASES = {
    "costly partition": [0.05] * 60 + [0.002] * 180,
    "costly first keys": [0.2] * 15 + [0.002] * 225,
    "costly last keys": [0.002] * 45 + [0.2] * 15 + [0.002] * 180,
    "one very costly key": [0.03] * 50 + [2.0] + [0.03] * 9 + [0.002] * 180,
}


def nap(record):
    number, seconds = record
    time.sleep(seconds)
    yield number % 40, 1


def slow_sum(key, values):
    time.sleep(0.02)
    yield key, sum(values)


def nap_on_key(key, naps):
    time.sleep(sum(naps))
    yield key, 1


def report(name, job, naps, **settings):
    real = aiomr.run_sync(job, aiomr.items(list(enumerate(naps))), workers=4, split_size=50, **settings).history
    replayed = aiomr.simulate(real).seconds
    times = f"real {real.seconds:.2f} s  replay {replayed:.2f} s  {replayed / real.seconds - 1:+6.1%}"
    print(f"{name:24} {times}  {real.stats.splits} splits")


def main():
    for name, (naps, settings) in CASES.items():
        report(name, aiomr.Job(nap, slow_sum), naps, **settings)
    for name, naps in REDUCE_CASES.items():
        report(name, aiomr.Job(lambda pair: [pair], nap_on_key, partitioner=aiomr.TotalOrder()), naps)


if __name__ == "__main__":
    main()
