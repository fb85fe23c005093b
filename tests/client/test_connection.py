import pickle
import socket
import time

import grpc
import pytest
import trustme

from batchwell import AccessError, BatchDataset, DataError, SpecError, UnavailableError
from tests.support.scripted import RESOLUTION, Scripted, counting, numbered_packet, numbers


def breaking(ending):
    """Two batches of a stream of five, and then trouble."""

    def script(request, context):
        start = int(request.position or 0)
        yield RESOLUTION
        yield numbered_packet([start, start + 1][: 5 - start], last=start == 4, counters={"dropped.empty": 1})
        if ending:
            context.abort(ending, "on cue")

    return script


@pytest.mark.parametrize("ending", [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, None])
def test_a_broken_stream_goes_on_from_its_position_on_another_replica(ending):
    with Scripted(breaking(ending)) as first, Scripted(breaking(ending)) as second:
        dataset = BatchDataset([first.address, second.address], timeout=0)
        assert numbers(dataset) == [0, 1, 2, 3, 4]
    assert [request.position for request in first.requests] == [b"", b"4"]
    assert [(one.position, dict(one.fingerprint)) for one in second.requests] == [(b"2", {"spec": "one"})]
    assert dataset.stats()["dropped"] == {"empty": 3}


def test_another_error_comes_after_the_batches_before_it_and_is_not_retried():
    with Scripted(breaking(grpc.StatusCode.FAILED_PRECONDITION)) as server:
        batches = iter(dataset := BatchDataset(server.address))
        assert numbers(batches, 2) == [0, 1]
        with pytest.raises(DataError, match="on cue"):
            next(batches)
    assert len(server.requests) == 1 and dataset.state_dict()["step"] == 2


def test_no_server_at_the_address_is_an_error_with_its_remedy(tmp_path):
    dataset = BatchDataset(f"unix:{tmp_path}/none", timeout=0.2)
    for use in (lambda: list(dataset), dataset.count, lambda: dataset.vocab_size):
        with pytest.raises(
            UnavailableError, match=r"No server answered at unix:.* for 0.2 s.*batchwell serve"
        ):
            use()


def test_a_server_that_never_gets_further_is_given_up_with_pauses():
    def script(request, context):
        yield RESOLUTION
        context.abort(grpc.StatusCode.UNAVAILABLE, "at its limit")

    with Scripted(script) as server, pytest.raises(UnavailableError, match="at its limit"):
        list(BatchDataset(server.address, timeout=0.5))
    assert 2 <= len(server.requests) <= 7


def test_a_slow_server_is_no_timeout_and_counts_as_waiting():
    def script(request, context):
        yield RESOLUTION
        time.sleep(0.3)
        yield numbered_packet([0], last=True)

    with Scripted(script) as server:
        assert numbers(dataset := BatchDataset(server.address, timeout=0.01)) == [0]
    assert dataset.stats()["waited_seconds"] >= 0.3


def test_ranks_spread_over_a_list_of_addresses(monkeypatch):
    with Scripted(counting(1)) as first, Scripted(counting(1)) as second:
        monkeypatch.setenv("BATCHWELL_ADDRESS", f"{first.address}, {second.address}")
        for rank in range(4):
            list(BatchDataset(rank=rank, world_size=4))
    assert [[one.rank for one in server.requests] for server in (first, second)] == [[0, 2], [1, 3]]


def test_ranks_spread_over_the_addresses_of_one_name_and_check_its_certificate(monkeypatch, pki):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, 0)) for host in ("127.0.0.2", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **keywords: found)
    credentials = pki.server("batches.test")
    with (
        Scripted(counting(1), credentials=credentials) as first,
        Scripted(counting(1), listen=f"127.0.0.2:{first.port}", credentials=credentials) as second,
    ):
        for rank in range(4):
            list(BatchDataset(f"batches.test:{first.port}", tls=pki.ca, rank=rank, world_size=4, timeout=0))
    assert [[one.rank for one in server.requests] for server in (first, second)] == [[0, 2], [1, 3]]


def test_a_replica_that_failed_is_not_the_first_to_be_asked_again():
    def refuse(request, context):
        context.abort(grpc.StatusCode.UNAVAILABLE, "draining")

    with Scripted(refuse) as bad, Scripted(counting(2)) as good:
        dataset = BatchDataset([bad.address, good.address], timeout=0)
        assert numbers(dataset) == numbers(dataset) == [0, 1]
    assert len(bad.requests) == 1


def test_a_message_may_have_any_size():
    with Scripted(lambda *_: iter([RESOLUTION, numbered_packet([3], width=3 << 20, last=True)])) as server:
        [batch] = BatchDataset(server.address)
    assert batch["input_ids"].sum() == 9 << 20


def test_the_token_reaches_the_server_and_nothing_else(monkeypatch):
    monkeypatch.setenv("BATCHWELL_AUTH_TOKEN", "s3cret\n")
    with Scripted(counting(1)) as server:
        [batch] = dataset = BatchDataset(server.address)
        list(BatchDataset(server.address, auth_token="given"))
    assert [one["authorization"] for one in server.metadata] == ["Bearer s3cret", "Bearer given"]
    assert "s3cret" not in repr([dataset, vars(dataset), dataset.state_dict(), pickle.dumps(batch)])
    with pytest.raises(SpecError, match="printable ASCII") as caught:
        BatchDataset(server.address, auth_token="s3cret\nmore")
    assert "s3cret" not in str(caught.value)


class Pki:
    def __init__(self, folder):
        self.authority, self.ca = trustme.CA(), folder / "ca.pem"
        self.authority.cert_pem.write_to_path(self.ca)
        leaf = self.authority.issue_cert("trainer")
        self.client = {"cert": folder / "cert.pem", "key": folder / "key.pem"}
        leaf.cert_chain_pems[0].write_to_path(self.client["cert"])
        leaf.private_key_pem.write_to_path(self.client["key"])

    def server(self, name="127.0.0.1", mutual=False):
        leaf = self.authority.issue_cert(name)
        pair = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes())
        return grpc.ssl_server_credentials([pair], self.ca.read_bytes() if mutual else None, mutual)


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("ours"))


def test_mutual_tls_streams(pki):
    with Scripted(counting(2), credentials=pki.server(mutual=True)) as server:
        assert numbers(BatchDataset(server.address, tls={"ca": pki.ca, **pki.client})) == [0, 1]


def test_each_mismatch_of_tls_is_named_at_once(pki, tmp_path):
    stranger = Pki(tmp_path)
    for credentials, tls, words in [
        (pki.server(), stranger.ca, "not trusted"),
        (pki.server(), True, "not trusted"),
        (pki.server("other.test"), pki.ca, "for another name"),
        (pki.server(), None, "It speaks TLS"),
        (None, pki.ca, "does not speak TLS"),
        (pki.server(mutual=True), pki.ca, "refuses clients with no certificate"),
        (pki.server(mutual=True), {"ca": pki.ca, **stranger.client}, "refuses this client certificate"),
    ]:
        with (
            Scripted(counting(1), credentials=credentials) as server,
            pytest.raises(AccessError, match=words),
        ):
            list(BatchDataset(server.address, tls=tls, timeout=10))
