"""Random faults under trainers whose every batch must equal a calm run's: `make soak`."""

import argparse
import itertools
import logging
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.faults import faults
from tests.faults.cluster import cluster_of, write_corpus
from tests.faults.trainers import Trainers, calm_run

RANKS, EPOCHS = 4, range(3)


def soak(folder, count, rng, order):
    write_corpus(folder, megabytes=4)
    calm = calm_run(folder, RANKS, lambda: EPOCHS, order=order)
    struck, started = Counter(), time.monotonic()
    # With little memory, replicas keep going back to Redis and to the files.
    with (
        cluster_of(3, folder, "--memory", 4) as cluster,
        Trainers(cluster.addresses, RANKS, lambda: itertools.cycle(EPOCHS), order=order) as trainers,
    ):
        digests = trainers.run(1)
        while struck.total() < count:
            pair = [rng.choice(faults.REPLICA_FAULTS), rng.choice(faults.REDIS_FAULTS)]
            chosen = rng.choice([pair, pair[:1], pair[1:]])
            goal = len(digests[0]) + rng.randint(100, 200)
            trainers.allow(goal)
            time.sleep(rng.uniform(0, 0.05))
            with ExitStack() as stack:
                for fault in chosen:
                    stack.enter_context(fault(cluster, random.Random(rng.random())))
                # Half of the faults last until the ranks are past them, and the others end at any moment.
                if rng.random() < 0.5:
                    trainers.run(goal)
                else:
                    time.sleep(rng.uniform(0, 1))
            trainers.run(goal + 64)
            for rank, mine in enumerate(digests):
                for index, (got, expected) in enumerate(zip(mine, itertools.cycle(calm[rank]))):
                    assert got == expected, f"batch {index} of rank {rank} differs from the calm run's"
            assert not (logs := [one.log for one in cluster.replicas if "Traceback" in one.log]), logs[0]
            struck.update(names := [fault.__name__ for fault in chosen])
            print(f"{struck.total():4} {time.monotonic() - started:5.0f} s  {' + '.join(names)}", flush=True)
    print(f"{struck.total()} faults changed none of {sum(map(len, digests)):,} batches: {dict(struck)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument(
        "--seed", type=int, default=0, help="fixes the faults and their order, not their timing"
    )
    parser.add_argument("--order", default="streaming")
    arguments = parser.parse_args()
    logging.getLogger("batchwell").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="soak-") as scratch:
        soak(Path(scratch), arguments.faults, random.Random(arguments.seed), arguments.order)
