"""Who is let in. `timeout` is left at its minutes wherever a refusal must not be retried."""

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchwell import AccessError, BatchDataset, BatchwellError, DataError
from batchwell.v1 import service_pb2
from tests.support.redis import Redis
from tests.support.servers import Server
from tests.support.waiting import wait_until

TOKEN, PASSWORD = "t0ken-of-the-server", "passw0rd-of-redis"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Files by name. Each certificate lies in one file with its key."""
    folder, ours, theirs = tmp_path_factory.mktemp("pem"), trustme.CA(), trustme.CA()
    blobs = {"ca": ours.cert_pem, "other_ca": theirs.cert_pem}
    for name, authority in (("server", ours), ("client", ours), ("stranger", theirs)):
        blobs[name] = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: folder / name for name in blobs}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def guarded(root, pem):
    """With TLS, a token, and a password in its Redis URL."""
    with Redis("--requirepass", PASSWORD) as redis:
        env = {
            "BATCHWELL_AUTH_TOKEN": TOKEN,
            "BATCHWELL_REDIS": f"redis://:{PASSWORD}@127.0.0.1:{redis.port}",
        }
        flags = ["--tls-cert", pem["server"], "--tls-key", pem["server"], "--workers", 1]
        with Server(*flags, data_root=root, env=env) as server:
            server.redis = redis
            yield server


@pytest.fixture(scope="module")
def mutual(root, pem):
    flags = ["--tls-cert", pem["server"], "--tls-key", pem["server"], "--tls-client-ca", pem["ca"]]
    with Server(*flags, "--workers", 1, data_root=root) as server:
        yield server


@pytest.fixture
def spec(spec_in, root):
    return spec_in(root)


def test_the_right_token_gets_batches_over_tls(guarded, pem, spec):
    assert len(list(BatchDataset(guarded.address, auth_token=TOKEN, tls=pem["ca"], **spec))) == 20


@pytest.mark.parametrize("token", ["", "wrong", TOKEN[:-1], TOKEN + "x"])
@pytest.mark.parametrize("call", [list, BatchDataset.count, BatchDataset.vocab_size.fget])
def test_a_wrong_or_missing_token_is_refused_and_not_retried(guarded, pem, spec, token, call):
    before = guarded.metric("batchwell_errors_total", status="UNAUTHENTICATED")
    with pytest.raises(AccessError, match="BATCHWELL_AUTH_TOKEN"):
        call(BatchDataset(guarded.address, auth_token=token, tls=pem["ca"], **spec))
    assert guarded.metric("batchwell_errors_total", status="UNAUTHENTICATED") == before + 1


def test_health_needs_no_token_and_every_call_of_the_contract_does(guarded, pem):
    [service] = service_pb2.DESCRIPTOR.services_by_name.values()
    with grpc.secure_channel(
        guarded.address, grpc.ssl_channel_credentials(pem["ca"].read_bytes())
    ) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert answer.status == answer.SERVING
        for method in service.methods:
            call = channel.unary_stream(f"/{service.full_name}/{method.name}")(b"", timeout=30)
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_server_certificate_of_another_authority_or_name_is_refused(guarded, pem, spec):
    with pytest.raises(AccessError, match="not trusted"):
        list(BatchDataset(guarded.address, auth_token=TOKEN, tls=pem["other_ca"], **spec))
    with pytest.raises(AccessError, match="another name"):
        address = guarded.address.replace("127.0.0.1", "localhost")
        list(BatchDataset(address, auth_token=TOKEN, tls=pem["ca"], **spec))


def test_a_client_without_tls_is_pointed_to_it(guarded, spec):
    with pytest.raises(BatchwellError, match="tls"):
        list(BatchDataset(guarded.address, auth_token=TOKEN, timeout=0.3, **spec))


def test_no_secret_reaches_a_log_or_an_error(guarded, pem, spec, caplog):
    dataset = BatchDataset(guarded.address, auth_token=TOKEN, tls=pem["ca"], **spec | {"data": "missing"})
    with pytest.raises(DataError) as missing:
        list(dataset)
    with pytest.raises(AccessError) as refused:
        list(BatchDataset(guarded.address, auth_token=TOKEN + "x", tls=pem["ca"], **spec))
    guarded.redis.stop()
    assert list(BatchDataset(guarded.address, auth_token=TOKEN, tls=pem["ca"], **spec))
    wait_until(lambda: "is away" in guarded.log)
    seen = repr([guarded.log, caplog.text, missing.value, refused.value, dataset, dataset.state_dict()])
    assert TOKEN not in seen and PASSWORD not in seen


def test_mutual_tls_lets_in_a_certificate_of_its_authority(mutual, pem, spec):
    tls = {"ca": pem["ca"], "cert": pem["client"], "key": pem["client"]}
    assert len(list(BatchDataset(mutual.address, tls=tls, **spec))) == 20


@pytest.mark.parametrize("name", [None, "stranger"])
def test_mutual_tls_keeps_out_any_other_client(mutual, pem, spec, name):
    tls = {"ca": pem["ca"], "cert": pem.get(name), "key": pem.get(name)}
    with pytest.raises(BatchwellError, match="cert"):
        list(BatchDataset(mutual.address, tls=tls, timeout=0.3, **spec))


@pytest.mark.parametrize(
    "flags", [[], ["--auth-token", " "], ["--tls-cert", "server", "--tls-key", "server"]]
)
def test_listening_beyond_loopback_with_no_guard_is_refused(tmp_path, pem, flags):
    server = Server("--listen", "0.0.0.0:0", *(pem.get(flag, flag) for flag in flags), data_root=tmp_path)
    with pytest.raises(RuntimeError, match="--insecure") as refusal, server:
        pass
    assert "Traceback" not in str(refusal.value)


@pytest.mark.parametrize("flags", [["--insecure"], ["--auth-token", TOKEN]])
def test_listening_beyond_loopback_takes_a_token_or_insecure(tmp_path, flags):
    with Server("--listen", "0.0.0.0:0", "--workers", 1, *flags, data_root=tmp_path) as server:
        assert server.address.startswith("0.0.0.0:")
