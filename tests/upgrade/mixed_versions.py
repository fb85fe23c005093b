"""A rolling upgrade: each side of an earlier release against this one's other side. `make upgrade-test`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.stored.test_stored import SPECS
from tests.support.data import ROOT
from tests.support.glm import save_glm_tokenizer
from tests.support.jobs import LAYOUTS, PADDED, WHOLE, sentences
from tests.support.redis import Redis
from tests.support.servers import Server
from tests.support.sources import save
from tests.support.stored import STORED

ACCEPTED = {
    "sft": LAYOUTS,
    "causal": LAYOUTS,
    "seq2seq": PADDED,
    "span_corruption": PADDED,
    "preference": PADDED,
}


def specs():
    """Every task in every layout that it accepts, and sources that are large enough for several groups."""
    found = dict(SPECS)
    for name, spec in SPECS.items():
        if name == spec["task"]:
            found |= {f"{name}, {layout}": spec | {"layout": layout} for layout in ACCEPTED.get(name, WHOLE)}
    found["shards"] = SPECS["concat"] | {"data": "shards", "batch_size": 64, "shuffle_window": 64 << 10}
    found["prompts"] = SPECS["sft"] | {"task": {"sft": {"generate": True}}}
    return {name: spec | {"rank": 1, "world_size": 3} for name, spec in found.items()}


def ask(site, address, jobs):
    """What the client in `site` gets. None is this checkout."""
    script, env = (
        Path(__file__).with_name("client.py"),
        os.environ | ({"PYTHONPATH": str(site)} if site else {}),
    )
    result = subprocess.run(
        [sys.executable, script],
        input=json.dumps([address, jobs]),
        stdout=subprocess.PIPE,
        text=True,
        env=env,
        check=True,
    )
    answer = json.loads(result.stdout)
    assert Path(answer["from"]).is_relative_to(site or ROOT), answer["from"]
    return answer["jobs"]


def check(what, got, expected):
    differing = [name for name in expected if got[name] != expected[name]]
    assert not differing, f"{what}: {differing} differ. The first gave {str(got[differing[0]])[:500]}"
    batches = sum(len(one["batches"]) for one in got.values())
    print(f"{what}: {len(expected)} specs, {batches:,} batches, all equal")


def main(site, root):
    fresh = {name: (spec, None) for name, spec in specs().items()}
    legacy = {name: (spec | {"order": "legacy"}, None) for name, spec in specs().items()}
    with (
        Redis() as redis,
        Server("--redis", redis.url, data_root=root, env={"PYTHONPATH": str(site)}) as old,
        Server("--redis", redis.url, data_root=root) as new,
    ):
        expected = ask(site, old.address, fresh)
        assert all(one.get("batches") for one in expected.values()), expected
        check("old client, new server", ask(site, new.address, fresh), expected)
        check("new client with the legacy order, old server", ask(None, old.address, legacy), expected)
        check("new client with the legacy order, new server", ask(None, new.address, legacy), expected)

        resumed = {name: (spec, expected[name]["batches"][0][1]) for name, spec in specs().items()}
        rest = {name: one | {"batches": one["batches"][1:]} for name, one in expected.items()}
        for name, server in (("old", old), ("new", new)):
            check(f"new client with an old state, {name} server", ask(None, server.address, resumed), rest)

        current = ask(None, new.address, fresh)
        assert current["shards"]["batches"] != expected["shards"]["batches"]
        for addresses in ([old.address, new.address], [new.address, old.address]):
            check("new client, an old and a new replica", ask(None, addresses, fresh), current)
        newer = {"fresh": fresh["pad"], "resumed": (fresh["pad"][0], current["pad"]["batches"][0][1])}
        for name, answer in ask(None, old.address, newer).items():
            assert answer["error"].startswith("SpecError") and "would ignore order" in answer["error"], answer
            print(f"new client, old server, {name}: {answer['error']}")
        assert "Upgrade batchwell" in ask(site, new.address, newer)["resumed"]["error"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release")
    with tempfile.TemporaryDirectory(prefix="upgrade-") as scratch:
        site, root = Path(scratch, "site"), shutil.copytree(STORED / "data", Path(scratch, "data"))
        url = f"git+{ROOT.as_uri()}@{parser.parse_args().commit}"
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, url], check=True
        )
        save_glm_tokenizer(root / "glm")
        records = [{"text": text} for text in sentences(20_000)]
        for number in range(300):
            save(root / f"shards/{number:03}.jsonl{('.gz', '.zst', '')[number % 3]}", records[number::300])
        main(site, root)
