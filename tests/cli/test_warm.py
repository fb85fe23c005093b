import random
import re

import pytest
import trustme

from tests.support.cli import output, run
from tests.support.data import GPT2, write_jsonl
from tests.support.redis import Redis
from tests.support.servers import Server

TOKENIZED = "batchwell_tokenized_tokens_total"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server that wants a token and a client certificate, and whose Redis the tests may change."""
    root, authority = tmp_path_factory.mktemp("warm"), trustme.CA()
    authority.cert_pem.write_to_path(root / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(root / "both.pem")
    pem = {"tls_cert": root / "both.pem", "tls_key": root / "both.pem"}
    tls = [
        "--tls-cert",
        root / "both.pem",
        "--tls-key",
        root / "both.pem",
        "--tls-client-ca",
        root / "ca.pem",
    ]
    with (
        Redis() as redis,
        Server(
            "--redis", redis.url, "--auth-token", "secret", "--workers", 1, *tls, data_root=root
        ) as server,
    ):
        server.redis = redis
        server.access = {"server": server.address, "auth_token": "secret", "tls_ca": root / "ca.pem", **pem}
        yield server


def corpus(server, name, records, words):
    rng = random.Random(0)
    texts = [{"text": " ".join(rng.choices("abcdefgh", k=words))} for _ in range(records)]
    return {"data": write_jsonl(server.data_root / name, texts), "tokenizer": GPT2, "task": "causal"}


def test_after_warming_a_job_takes_its_tokens_from_redis(guarded):
    guarded.redis.client.config_set("maxmemory", 0)
    flags = corpus(guarded, "warm.jsonl", 50, 20) | guarded.access

    def tokenized_by_job(seed):
        before = guarded.metric(TOKENIZED)
        out = output("preview", max_length=128, layout="pack", seed=seed, epoch=2, batches=99, **flags)
        assert out.count("╭") == 50
        return guarded.metric(TOKENIZED) - before

    result = run("warm", max_length=64, **flags)
    assert (result.status, result.err) == (0, "") and "Read 50 records" in result.out
    assert tokenized_by_job(seed=1) == 0
    guarded.redis.client.flushall()
    assert tokenized_by_job(seed=2) == 50 * 21


def test_it_warns_early_and_at_the_end_when_the_tokens_will_not_fit(guarded):
    guarded.redis.client.config_set("maxmemory", 2_000_000, "maxmemory-policy", "allkeys-lru")
    spec = corpus(guarded, "large.jsonl", 1500, 1000)
    result = run("warm", max_length=64, shuffle_window=1 << 20, **spec, **guarded.access)
    assert result.status == 0
    sizes = re.findall(r"won't fit. They take (about )?(\d\.\d) MB and the cache holds 2.0 MB", result.err)
    assert [(about, float(size)) for about, size in sizes] == [("about ", pytest.approx(3, rel=0.1)), ("", 3)]
    assert guarded.redis.client.info()["evicted_keys"] > 0


def test_a_wrong_token_is_refused(guarded):
    spec = corpus(guarded, "small.jsonl", 2, 2)
    result = run("warm", max_length=64, **spec, **guarded.access | {"auth_token": "other"})
    assert result.status == 1 and "token is wrong" in result.err


def test_it_fails_when_redis_keeps_nothing(guarded):
    guarded.redis.client.config_set("maxmemory", 1000, "maxmemory-policy", "noeviction")
    result = run("warm", max_length=64, **corpus(guarded, "small.jsonl", 2, 2), **guarded.access)
    assert (result.status, result.out) == (1, "") and "The cache is not warm" in result.err


def test_it_fails_when_redis_is_down(guarded):
    guarded.redis.stop()
    result = run("warm", max_length=64, **corpus(guarded, "small.jsonl", 2, 2), **guarded.access)
    guarded.redis.start()
    assert (result.status, result.out) == (1, "") and "The cache is not warm" in result.err


def test_it_needs_an_address():
    result = run("warm", data="a.jsonl", tokenizer=GPT2, task="causal", max_length=8)
    assert result.status == 1 and "Pass --server" in result.err
