"""deploy/monitoring, by Prometheus's own tool. `tests/faults/test_signals.py` checks the metrics' names."""

import json
import subprocess

import yaml

from tests.support.data import ROOT

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
# One sample per minute, as a replica gives them when all is well.
CALM = {
    'up{job="batchwell"}': "1x30",
    "batchwell_ready{}": "1x30",
    'batchwell_job_wait_seconds{job_id="a"}': "2x30",
    'batchwell_worker_replacements_total{reason="frozen"}': "0x20 1x9",
    'batchwell_worker_replacements_total{reason="abandoned"}': "0+1x30",
    "batchwell_queued_calls{}": "5x30",
    "batchwell_stream_wait_seconds_sum{}": "0+1x30",
    "batchwell_read_wait_seconds{}": "1x30",
    'batchwell_source_errors_total{job_id="a",source="web"}': "3x30",
    'batchwell_cache_up{tier="redis",access="write"}': "1x27 0x2",
    'batchwell_damaged_values_total{tier="store"}': "0x30",
}
# For each alert, the series that makes it fire.
FAULTS = {
    "BatchwellJobWaiting": ('batchwell_job_wait_seconds{job_id="a"}', "0x28 60 120"),
    "BatchwellReplicaDown": ('up{job="batchwell"}', "1x20 0x9"),
    "BatchwellNoReplicaReady": ("batchwell_ready{}", "1x20 stale"),
    "BatchwellReplicaNotReady": ("batchwell_ready{}", "1x20 0x9"),
    "BatchwellWorkersReplaced": ('batchwell_worker_replacements_total{reason="frozen"}', "0+1x30"),
    "BatchwellWorkersBusy": ("batchwell_stream_wait_seconds_sum{}", "0+50x30"),
    "BatchwellSlowRead": ("batchwell_read_wait_seconds{}", "0x29 40"),
    "BatchwellSourceErrors": ('batchwell_source_errors_total{job_id="a",source="web"}', "0x28 1 1"),
    "BatchwellCacheDown": ('batchwell_cache_up{tier="redis",access="write"}', "1x20 0x9"),
    "BatchwellDamagedValues": ('batchwell_damaged_values_total{tier="store"}', "0x20 1x9"),
}


def promtool(*arguments, content, folder):
    (path := folder / "input.yaml").write_text(yaml.safe_dump(content))
    done = subprocess.run(["promtool", *arguments, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def case(series, alerts, firing):
    inputs = [{"series": name.replace("{", '{instance="r",'), "values": one} for name, one in series.items()]
    count = f'count(ALERTS{{alertstate="firing", alertname=~"{alerts}"}}) or vector(0)'
    check = {"expr": count, "eval_time": "30m", "exp_samples": [{"labels": "{}", "value": firing}]}
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_each_alert_fires_for_its_fault_and_none_when_all_is_well(tmp_path):
    [group] = yaml.safe_load(ALERTS.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(FAULTS)
    cases = [case(CALM, ".*", 0), *(case(CALM | dict([fault]), name, 1) for name, fault in FAULTS.items())]
    promtool("test", "rules", content={"rule_files": [str(ALERTS)], "tests": cases}, folder=tmp_path)


def test_the_dashboards_queries_are_valid(tmp_path):
    text = (ROOT / "deploy/monitoring/dashboard.json").read_text().replace("$__rate_interval", "1m")
    queries = [target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    promtool("check", "rules", content={"groups": [{"name": "all", "rules": rules}]}, folder=tmp_path)
