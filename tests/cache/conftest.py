from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import trustme

from tests.support.ports import free_port
from tests.support.redis import Redis, redis_cluster

MEMORY = ["--maxmemory", "32mb"]


@contextmanager
def plain(folder):
    with Redis(*MEMORY) as node:
        yield node.url, [node]


@contextmanager
def cluster(folder):
    with redis_cluster(*MEMORY) as nodes:
        yield nodes[0].url, nodes


@contextmanager
def password_and_tls(folder):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := folder / "redis.pem"
    )
    tls = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    with Redis(*MEMORY, "--requirepass", "s3cret@/", *tls) as node:
        yield f"rediss://:s3cret%40%2F@127.0.0.1:{port}?ssl_ca_certs={ca}", [node]


@contextmanager
def acl_user(folder):
    """With no more rights than docs/operations.md asks for."""
    rights = ["~batchwell:*", "+get", "+set", "+del", "+pttl", "+pexpire", "+info"]
    rights += ["+hset", "+hmget", "+scan"]
    with Redis(*MEMORY, "--requirepass", "other", "--user", "batchwell", "on", ">s3cret", *rights) as node:
        yield f"redis://batchwell:s3cret@127.0.0.1:{node.port}", [node]


@pytest.fixture(scope="module", params=[plain, cluster, password_and_tls, acl_user])
def started_redis(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("redis")) as (url, nodes):
        yield SimpleNamespace(url=url, nodes=nodes)


@pytest.fixture
def redis(started_redis):
    """Each way of running Redis in turn, empty."""
    for node in started_redis.nodes:
        node.client.flushall()
    return started_redis
