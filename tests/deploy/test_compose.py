"""No Docker engine is needed: the services' commands and health checks run as local processes."""

import json
import os
import re
import subprocess
import sys
import urllib.request

import pytest
import redis

from tests.support.data import ROOT
from tests.support.ports import free_port
from tests.support.program import PROGRAM, expected_output, output_of, running, write_chats


@pytest.fixture
def services(tmp_path):
    env = os.environ | {"BATCHWELL_DATA": str(tmp_path), "HF_TOKEN": "passed on"}
    config = subprocess.check_output(["docker-compose", "config", "--format", "json"], cwd=ROOT, env=env)
    return json.loads(config)["services"]


def instruction(name):
    return re.findall(rf"^{name} (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[-1]


def test_ports_stay_on_loopback_and_data_is_read_only(services, tmp_path):
    service = services["batchwell"]
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", ())} == {"127.0.0.1"}
    [data] = [volume for volume in service["volumes"] if volume["target"] == "/data"]
    assert (data["source"], data["read_only"]) == (str(tmp_path), True)
    assert service["environment"]["HF_TOKEN"] == "passed on"
    assert all(int(one["mem_limit"]) for one in services.values())
    assert int(instruction("USER")) != 0


def test_the_store_is_on_a_volume_that_the_images_user_owns(services):
    [store] = [volume for volume in services["batchwell"]["volumes"] if volume["source"] == "store"]
    assert store["type"] == "volume" and f"--store={store['target']}" in services["batchwell"]["command"]
    assert store["target"] in instruction("RUN").partition("install -d -o batchwell")[2].split()


def test_the_services_become_healthy_and_run_the_main_job(services, tmp_path):
    ports = {port: free_port() for port in ("50051", "9090", "6379")}
    local = {**ports, "0.0.0.0": "127.0.0.1", "//redis:": "//127.0.0.1:", "/data": tmp_path}
    local["/store"] = tmp_path / "store"

    def here(words):
        return [re.sub("|".join(local), lambda found: str(local[found[0]]), word) for word in words]

    checks = {name: here(service["healthcheck"]["test"][1:]) for name, service in services.items()}
    serve = here(json.loads(instruction("ENTRYPOINT")) + services["batchwell"]["command"])
    write_chats(tmp_path)
    with (
        running([*here(services["redis"]["command"]), "--bind", "127.0.0.1"], checks["redis"], cwd=tmp_path),
        running(serve, checks["batchwell"]) as server,
        redis.Redis("127.0.0.1", ports["6379"]) as cache,
    ):
        env = os.environ | {"BATCHWELL_ADDRESS": f"127.0.0.1:{ports['50051']}"}
        assert output_of(sys.executable, "-c", PROGRAM, env=env) == expected_output()
        assert cache.dbsize() and cache.info()["maxmemory_policy"] == "allkeys-lru"
        assert urllib.request.urlopen(f"http://127.0.0.1:{ports['9090']}/healthz").status == 200
    assert server.returncode == 0
    assert all(subprocess.run(check, capture_output=True).returncode for check in checks.values())
