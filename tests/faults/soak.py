"""Random faults under trainers whose every batch must equal a calm run's: `make soak`.

Three replicas, two Redis servers, nginx and four ranks each have a network namespace, which takes root.
"""

import argparse
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.faults import faults, hosts
from tests.faults.cluster import write_jobs
from tests.support.network import NoNamespacesError

# For each part of the cluster: the chance that a round strikes it, and the weights of its faults. Those that
# take many seconds are rare. Redis comes last, since other faults use it.
PARTS = [
    (0.8, {faults.store_damaged: 2, faults.store_deleted: 1}),
    (
        0.5,
        {
            hosts.replica_cut_off: 2,
            hosts.replica_cut_from_clients: 2,
            hosts.replica_cut_from_redis: 7,
            hosts.rank_cut_off: 2,
            hosts.link_slowed: 9,
        },
    ),
    (0.6, {hosts.proxy_killed: 1, hosts.proxy_reloaded: 1}),
    (
        0.22,
        {
            faults.replica_killed: 6,
            faults.replica_frozen: 10,
            faults.replica_restarted: 3,
            faults.all_replicas_down: 1,
            faults.workers_killed: 1,
            faults.worker_killed: 12,
            faults.worker_frozen: 15,
            faults.lease_holder_dead: 2,
        },
    ),
    (0.9, dict.fromkeys([*faults.REDIS_FAULTS, hosts.redis_failed_over], 1)),
]
# What the logs say when a fault has had its effect.
TRACES = [
    "made no progress",
    "died (signal 9)",
    "is away",
    "read only replica",
    "stores nothing new",
    "entries that are damaged",
    "Going on from the same position",
    "RST_STREAM",
    "moves from",
]


def choose(rng):
    struck = (weights for chance, weights in PARTS if rng.random() < chance)
    return [rng.choices(list(weights), list(weights.values()))[0] for weights in struck]


def strike(cluster, chosen, rng):
    """One round. Gives the longest that a rank waited for a batch."""
    # More than the buffers on the way hold.
    cluster.start_training(rng.randint(100, 200))
    time.sleep(rng.uniform(0, 0.05))
    # Half of the rounds' faults last until the ranks are past them, and the others end at any moment.
    lasting, seconds = rng.random() < 0.5, rng.uniform(0, 0.5)
    with ExitStack() as stack:
        for fault in chosen:
            stack.enter_context(fault(cluster, random.Random(rng.random())))
        if lasting:
            # Striking takes a moment, in which the ranks may have got all that they asked for.
            stall = max(cluster.finish_training(), cluster.train(100))
        else:
            time.sleep(seconds)
    return stall if lasting else max(cluster.finish_training(), cluster.train(32))


def soak(folder, count, rng):
    struck, stalls = Counter(), []
    with hosts.spread_cluster(folder, write_jobs(folder), replicas=3, ranks=4) as cluster:
        cluster.train(1)
        started = time.monotonic()
        while struck.total() < count:
            if not (chosen := choose(rng)):
                continue
            stall = strike(cluster, chosen, rng)
            for replica in cluster.replicas:
                replica.check_log()
            struck.update(names := [fault.__name__ for fault in chosen])
            stalls.append((stall, words := " + ".join(names)))
            print(f"{struck.total():4} {time.monotonic() - started:5.0f} s, stall {stall:4.1f} s  {words}")
        everything = "".join(one.full_log for one in cluster.replicas)
        everything += "".join(rank.log for rank in cluster.ranks)
    batches = sum(rank.batches for rank in cluster.ranks)
    print(f"{struck.total()} faults in {len(stalls)} rounds changed none of {batches:,} batches.")
    print("Faults:", dict(struck.most_common()))
    print("In the logs:", {trace: everything.count(trace) for trace in TRACES})
    stalls.sort()
    print(f"Longest stall: {stalls[-1][0]:.1f} s, under {stalls[-1][1]}.")
    print(f"The median round's: {stalls[len(stalls) // 2][0]:.1f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument(
        "--seed", type=int, default=0, help="fixes the faults and their order, not their timing"
    )
    arguments = parser.parse_args()
    logging.getLogger("batchwell").setLevel(logging.ERROR)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="soak-") as scratch:
        try:
            soak(Path(scratch), arguments.faults, random.Random(arguments.seed))
        except NoNamespacesError as error:
            sys.exit(f"The soak was not run. {error}")
