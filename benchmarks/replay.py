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


def nap(record):
    number, seconds = record
    time.sleep(seconds)
    yield number % 40, 1


def slow_sum(key, values):
    time.sleep(0.02)
    yield key, sum(values)


def main():
    for name, (naps, settings) in CASES.items():
        source = aiomr.items(list(enumerate(naps)))
        real = aiomr.run_sync(aiomr.Job(nap, slow_sum), source, workers=4, split_size=50, **settings).history
        replayed = aiomr.simulate(real).seconds
        print(f"{name:24} real {real.seconds:.2f} s  replay {replayed:.2f} s  {replayed / real.seconds - 1:+.1%}")


if __name__ == "__main__":
    main()
