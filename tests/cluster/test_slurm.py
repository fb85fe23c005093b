"""deploy/slurm.sbatch under a real Slurm of two nodes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.data import GPT2, ROOT, reference, write_jsonl
from tests.support.network import Network
from tests.support.waiting import wait_until

SETTINGS = """
ClusterName=test
SlurmctldHost=control
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/control.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=node[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
PROGRAM = """
import json, os, socket
from batchwell import BatchDataset

batches = BatchDataset(data="texts.jsonl", tokenizer="tokenizer", task="causal", max_length=32, batch_size=2)
rows = [ids[mask == 1].tolist() for b in batches for ids, mask in zip(b["input_ids"], b["attention_mask"])]
with open(f"{socket.gethostname()}.json", "w") as file:
    json.dump({"rows": rows, "address": os.environ["BATCHWELL_ADDRESS"]}, file)
"""


@contextmanager
def slurm(folder):
    """The nodes, and a function that runs a command on the controller."""
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    # Its autodetection would ask systemd for a scope. No plugin above uses cgroups.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (key := folder / "munge.key").write_bytes(os.urandom(64))
    key.chmod(0o600)
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        control, *nodes = map(network.add_host, ["control", "node0", "node1"])

        def start(host, *command):
            process = stack.enter_context(subprocess.Popen([*host.prefix, *command], env=env))
            stack.callback(process.terminate)

        def run(*command, **variables):
            options = {"env": env | variables, "cwd": folder, "stdout": subprocess.PIPE, "text": True}
            return subprocess.run([*control.prefix, *command], **options)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start(control, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start(control, "slurmctld", "-D")
        for node in nodes:
            start(node, "slurmd", "-D", "-N", node.name)
        wait_until(lambda: run("sinfo", "--noheader", "--format=%T %D").stdout == "idle 2\n", 120)
        yield nodes, run


@pytest.mark.timeout(600)
def test_the_script_feeds_each_node_its_share_and_then_stops_its_services(namespaces):
    texts, tokenizer = [f"Text number {number}." for number in range(40)], reference(GPT2)
    # Not pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, slurm(folder := Path(name)) as (nodes, run):
        write_jsonl(folder / "texts.jsonl", [{"text": text} for text in texts])
        tokenizer.save_pretrained(folder / "tokenizer")
        script = [ROOT / "deploy/slurm.sbatch", sys.executable, "-c", PROGRAM]
        job = run("sbatch", "--wait", "--nodes=2", "--output=job.log", *script, DATA=name, WORKERS="1")
        log = (folder / "job.log").read_text()
        assert job.returncode == 0, log
        results = [json.loads((folder / f"{node.name}.json").read_text()) for node in nodes]
        wait_until(lambda: not run("squeue", "--noheader").stdout)
        for node, port in [(nodes[0], 6379), (nodes[0], 50051), (nodes[1], 50051)]:
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((node.ip, port))
    expected = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
    assert sorted(row for result in results for row in result["rows"]) == sorted(expected)
    assert [len(result["rows"]) for result in results] == [20, 20]
    assert {result["address"] for result in results} == {"node0:50051,node1:50051"}
    assert log.count("cache in Redis at redis://node0:6379") == 2 and "Traceback" not in log
