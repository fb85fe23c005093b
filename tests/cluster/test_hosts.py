"""Each fault between hosts, alone, with the signal that shows it. Ranks check every batch as they go."""

import random
import signal
import time

import pytest

from tests.faults import faults, hosts
from tests.faults.cluster import write_jobs
from tests.support.waiting import wait_until

LOST = "Going on from the same position"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def spread(namespaces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with hosts.spread_cluster(folder, write_jobs(folder)[-1:], replicas=2, ranks=4) as cluster:
        yield cluster
        for replica in cluster.replicas:
            replica.check_log()


@pytest.fixture
def cluster(spread):
    """Rank 0 streams from replica 0 and rank 2 from replica 1. Ranks 1 and 3 go through nginx."""
    train_until(spread, lambda: all(is_using_redis(replica) for replica in spread.replicas))
    train_until(spread, lambda: all(replica.metric("batchwell_job_streams") for replica in spread.replicas))
    return spread


def train_until(cluster, condition):
    def has_come():
        cluster.train(32)
        return condition()

    wait_until(has_come, 120)


def is_using_redis(replica):
    return replica.metric("batchwell_cache_up", tier="redis") == 2


def count(words, parts):
    return sum(part.log.count(words) for part in parts)


def test_nginx_passes_on_the_death_of_its_replicas_as_a_reset_which_is_retried(cluster):
    before = count("RST_STREAM", cluster.ranks[1::2])
    with faults.all_replicas_down(cluster, random.Random(0)):
        cluster.train(200)
        # The reset comes after the batches that the sockets to nginx still hold, which can be hundreds.
        train_until(cluster, lambda: count("RST_STREAM", cluster.ranks[1::2]) > before)


def test_ranks_behind_nginx_leave_a_frozen_replica(cluster):
    before = count(LOST, cluster.ranks[1::2])

    def has_left():
        for replica in cluster.replicas:  # Since nginx may have chosen either.
            replica.process.send_signal(signal.SIGSTOP)
            try:
                cluster.train(1000)
            finally:
                replica.process.send_signal(signal.SIGCONT)
        return count(LOST, cluster.ranks[1::2]) > before

    # A rank notices nothing while the sockets to nginx still hold batches for it.
    wait_until(has_left, 120)


def test_ranks_outlast_their_proxy(cluster):
    before = count(f"Lost {cluster.proxy.address}", cluster.ranks)
    with hosts.proxy_killed(cluster, random.Random(0)):
        cluster.train(200)
    assert count(f"Lost {cluster.proxy.address}", cluster.ranks) > before


def test_a_rank_leaves_a_replica_that_is_cut_off_and_moves_back_by_itself(cluster):
    rank, own = cluster.ranks[0], cluster.replicas[0]
    train_until(cluster, lambda: f"at ipv4:{rank.host.ip}" in own.log)
    before, moves = rank.log.count(LOST), rank.log.count("moves from")
    with cluster.network.cut(own.host):
        train_until(cluster, lambda: rank.log.count(LOST) > before)
    # Slowly, or the job would end first, and the next start on the rank's own replica anyway.
    train_until(cluster, lambda: time.sleep(1) or rank.log.count("moves from") > moves)


def test_a_replica_that_is_cut_from_redis_says_so_and_goes_on(cluster):
    replica = cluster.replicas[0]
    with cluster.network.cut(replica.host, [cluster.redis.host]):
        train_until(cluster, lambda: not is_using_redis(replica))
        cluster.train(200)
    train_until(cluster, lambda: is_using_redis(replica))


def test_replicas_follow_a_failover_of_redis(cluster):
    with hosts.redis_failed_over(cluster, random.Random(0)), faults.redis_flushed(cluster, None):
        train_until(cluster, lambda: all("read only replica" in one.log for one in cluster.replicas))
        train_until(cluster, lambda: all(map(is_using_redis, cluster.replicas)))
        train_until(cluster, cluster.redis.client.dbsize)
    addresses = {client["addr"].partition(":")[0] for client in cluster.redis.client.client_list()}
    assert addresses >= {replica.host.ip for replica in cluster.replicas}


def test_a_slow_link_loses_no_replica(cluster):
    cluster.train(200)
    before = count(LOST, cluster.ranks)
    with cluster.network.slowed(cluster.replicas[0].host, megabits=2) as is_delayed:
        cluster.train(200)
    assert count(LOST, cluster.ranks) == before
    if not is_delayed:
        pytest.skip("The link was throttled, but this kernel has no netem to delay it.")
