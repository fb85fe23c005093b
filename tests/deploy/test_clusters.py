import os
import socket
import subprocess
import sys

import pytest

from tests.support.data import ROOT
from tests.support.ports import free_port
from tests.support.program import PROGRAM, expected_output, output_of, write_chats

DEPLOY = ROOT / "deploy"
# A Slurm of one node, this one.
STAND_INS = {"scontrol": "echo 127.0.0.1", "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"'}


def test_the_manifests_fit_the_schema_and_a_misspelt_one_does_not(tmp_path):
    manifests = sorted(DEPLOY.glob("kubernetes/*.yaml"))
    (misspelt := tmp_path / "misspelt.yaml").write_text(manifests[0].read_text().replace("Probe:", "probe:"))
    output_of("kubernetes-validate", "--strict", *manifests)
    assert subprocess.run(["kubernetes-validate", "--strict", misspelt], capture_output=True).returncode


def test_the_slurm_script_feeds_its_command_and_then_stops_its_services(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    write_chats(tmp_path)
    ports = {"PORT": free_port(), "REDIS_PORT": free_port()}
    settings = {
        "DATA": tmp_path,
        "BIND": "127.0.0.1",
        "WORKERS": 1,
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    slurm = {"SLURM_JOB_NODELIST": "node", "SLURM_CPUS_ON_NODE": 1}
    env = os.environ | {name: str(value) for name, value in (ports | settings | slurm).items()}
    command = ["bash", DEPLOY / "slurm.sbatch", sys.executable, "-c", PROGRAM]
    job = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert job.returncode == 0, job.stderr
    assert expected_output() in job.stdout
    for port in ports.values():
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
