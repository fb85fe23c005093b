"""A cluster whose every part has a host of its own, and the faults that only such a one can have."""

import signal
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.faults.cluster import Cluster
from tests.faults.ranks import Rank, digests_of
from tests.support.network import Network
from tests.support.nginx import PORT, Nginx
from tests.support.redis import Redis
from tests.support.servers import Server


@dataclass
class SpreadCluster(Cluster):
    network: Network
    # The Redis that a failover makes the primary.
    standby: Redis
    proxy: Nginx
    store: Path
    ranks: list[Rank]

    def train(self, batches):
        """The longest that a rank waited for one of them."""
        self.start_training(batches)
        return self.finish_training()

    def start_training(self, batches):
        for rank in self.ranks:
            rank.ask_for(batches)

    def finish_training(self):
        return max(rank.finish() for rank in self.ranks)


@contextmanager
def spread_cluster(folder, jobs, *, replicas, ranks):
    """Even ranks find the replicas by their common name, and odd ones go through nginx.

    No host reaches the hub, so the jobs' tokenizers must lie in the folder.
    """
    with Server("--workers", 1, data_root=folder) as server:
        calm = [list(digests_of(server.address, rank, ranks, jobs)) for rank in range(ranks)]
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        primary, standby = (stack.enter_context(Redis(host=network.add_host(f"redis{n}"))) for n in range(2))
        network.set_name("cache", [primary.host])
        hosts = [network.add_host(f"replica{number}") for number in range(replicas)]
        network.set_name("batchwell", hosts)
        # With little memory, replicas keep going back to Redis, the store and the files.
        flags = ["--redis", "redis://cache", "--store", folder / "store", "--workers", 1, "--memory", 3]
        servers = [stack.enter_context(Server(*flags, data_root=folder, host=host)) for host in hosts]
        proxy = stack.enter_context(Nginx(network.add_host("proxy")))
        trainers = []
        for rank in range(ranks):
            host, address = network.add_host(f"rank{rank}"), [f"batchwell:{PORT}", proxy.address][rank % 2]
            one = Rank(host, address, rank, ranks, jobs, calm[rank], folder / f"{host.name}.log")
            trainers.append(stack.enter_context(one))
        yield SpreadCluster(primary, servers, network, standby, proxy, folder / "store", trainers)


def replica_cut_off(cluster, rng):
    return cluster.network.cut(rng.choice(cluster.replicas).host)


def replica_cut_from_clients(cluster, rng):
    """It still reaches Redis, and so keeps its leases."""
    clients = [cluster.proxy.host, *(rank.host for rank in cluster.ranks)]
    return cluster.network.cut(rng.choice(cluster.replicas).host, clients)


def replica_cut_from_redis(cluster, rng):
    return cluster.network.cut(rng.choice(cluster.replicas).host, [cluster.redis.host])


@contextmanager
def rank_cut_off(cluster, rng):
    with cluster.network.cut(rng.choice(cluster.ranks).host):
        time.sleep(rng.uniform(0.2, 2))
    yield


def link_slowed(cluster, rng):
    part = rng.choice([cluster.redis, cluster.proxy, *cluster.replicas])
    return cluster.network.slowed(part.host, megabits=rng.choice([4, 16]))


@contextmanager
def proxy_killed(cluster, rng):
    cluster.proxy.stop()
    time.sleep(rng.uniform(0, 0.3))
    cluster.proxy.start()
    yield


@contextmanager
def proxy_reloaded(cluster, rng):
    cluster.proxy.process.send_signal(signal.SIGHUP)
    yield


@contextmanager
def redis_failed_over(cluster, rng):
    """As a managed Redis does it: the name moves, and the old primary keeps its connections, read-only."""
    old, new = cluster.redis, cluster.standby
    new.client.replicaof("NO", "ONE")
    old.client.replicaof(new.host.ip, new.port)
    cluster.network.set_name("cache", [new.host])
    cluster.redis, cluster.standby = new, old
    yield
