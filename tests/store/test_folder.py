import asyncio
import os
import shutil
import stat
import subprocess
import sys
import time

import pytest

from batchwell_server.store import breaker, writes
from batchwell_server.store.framing import wrap
from tests.support.data import ROOT
from tests.support.store import entry_files, file_holding, fill, held, opened, values
from tests.support.waiting import asynchronous, eventually

MIB = 1 << 20


def child(program, *arguments, before=()):
    start = (
        "import asyncio, os, sys\nfrom tests.support.store import *\nfrom tests.support.waiting import *\n"
    )
    command = [
        *before,
        sys.executable,
        "-c",
        f"{start}{program}\nasyncio.run(main(*sys.argv[1:]))",
        *arguments,
    ]
    return subprocess.Popen(list(map(str, command)), cwd=ROOT, stderr=subprocess.PIPE, text=True)


def log_of(process):
    try:
        log = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 0, log
    return log.splitlines()


def set_age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_the_frame_is_the_one_that_the_first_release_wrote():
    assert wrap("batchwell:a", b"tokens").hex() == "6277656c6c00000105c7b4dcbc8c9a47746f6b656e73"


@asynchronous
async def test_values_are_visible_at_once_and_outlive_the_store(tmp_path):
    entries = values(100) | {"survey:../é": b"", "large": bytes(32 * MIB)}
    async with opened(tmp_path / "a/b") as store:
        for key, value in entries.items():
            await store.put(key, memoryview(value))
            assert await store.get_each([key, "absent", key]) == [value, None, value]
    async with opened(tmp_path / "a/b") as store:
        assert await held(store, [*entries, "absent"]) == entries


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[:7] + b"\2" + data[8:],
        lambda data: wrap("another key", data[16:]),
    ],
)
@asynchronous
async def test_a_damaged_entry_is_a_miss_until_it_is_put_again(tmp_path, caplog, damage):
    entries = values(3)
    async with opened(tmp_path) as store:
        await fill(store, entries)
        for path in entry_files(tmp_path):
            path.write_bytes(damage(path.read_bytes()))
        assert await held(store, entries) == {}
        for key, value in entries.items():
            store.backfill(key, value)  # It would leave the entry as it is, and must not hide the put.
        await fill(store, entries)
        assert await held(store, entries) == entries
    assert ["damaged" in line for line in caplog.messages] == [True]


@asynchronous
async def test_backfill_writes_what_is_absent_and_marks_what_is_there(tmp_path):
    async with opened(tmp_path) as store:
        await fill(store, {"old": b"first"})
        set_age(path := file_holding(tmp_path, b"first"), 1000)
        store.backfill("old", b"second")
        store.backfill("new", memoryview(b"third"))
        await store.flush()
        assert time.time() - path.stat().st_mtime < 500
        assert await held(store, ["old", "new"]) == {"old": b"first", "new": b"third"}


@asynchronous
async def test_a_full_queue_makes_put_wait_and_drops_backfills(tmp_path, monkeypatch):
    monkeypatch.setattr(writes, "QUEUE_BYTES", MIB)
    entries, offered = values(40, 100_000), values(40, 100_000, "offered")
    async with opened(tmp_path) as store:
        for count, (key, value) in enumerate(entries.items(), 1):
            await store.put(key, value)
            assert count - len(entry_files(tmp_path)) <= 10
        await store.flush()
        for key, value in offered.items():
            store.backfill(key, value)
        await store.flush()
        assert await held(store, entries) == entries
        assert len(await held(store, offered)) == 5


@asynchronous
async def test_only_old_temporary_files_are_cleaned_up(tmp_path):
    (folder := tmp_path / "batchwell-store/tmp").mkdir(parents=True)
    for name, age in {"a" * 32: 4000, "b" * 32: 60, "notes.txt": 4000}.items():
        (folder / name).touch()
        set_age(folder / name, age)
    async with opened(tmp_path) as store:
        await fill(store, values(1))
    assert sorted(os.listdir(folder)) == ["b" * 32, "notes.txt"]


@asynchronous
async def test_a_folder_that_is_deleted_is_made_again(tmp_path, caplog):
    entries = values(50)
    async with opened(tmp_path / "store", private=True) as store:
        await fill(store, entries)
        shutil.rmtree(tmp_path / "store")
        assert await held(store, entries) == {}
        assert await fill(store, entries) and await held(store, entries) == entries
    assert ["was deleted" in line for line in caplog.messages] == [True]
    assert stat.S_IMODE((tmp_path / "store").stat().st_mode) == 0o700


@asynchronous
async def test_a_file_in_the_folders_place_is_reported_once_and_so_is_the_recovery(tmp_path, caplog):
    (path := tmp_path / "store").write_text("mine")
    async with opened(path) as store:
        assert not await fill(store, values(100))
        await asyncio.sleep(5 * breaker.RETRY_SECONDS)
        assert await held(store, values(100)) == {} and path.read_text() == "mine"
        path.unlink()
        await eventually(store.flush)
    failure, recovery = caplog.messages
    assert "Not a directory. Check" in failure and "keeps values again" in recovery


FULL_THEN_READ_ONLY = """
from batchwell_server.store import breaker
breaker.RETRY_SECONDS = 0.02
def mount(*words):
    assert os.spawnvp(os.P_WAIT, "mount", ["mount", *words]) == 0
async def main(folder):
    mount("-t", "tmpfs", "-o", "size=1m", "tmpfs", folder)
    first, more = values(3), values(4, 600_000, "more")
    async with opened(folder) as store:
        assert await fill(store, first) and not await fill(store, more)
        assert await held(store, first) == first
        mount("-o", "remount,size=8m", folder)
        await eventually(store.flush)
        assert await fill(store, more) and os.listdir(folder + "/batchwell-store/tmp") == []
        mount("-o", "remount,ro", folder)
        assert not await fill(store, values(1, group="late"))
    async with opened(folder) as store:
        assert await held(store, first | more) == first | more
"""


def test_a_full_or_read_only_disk_is_still_read(tmp_path):
    mount = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    log = log_of(child(FULL_THEN_READ_ONLY, tmp_path, before=mount[:2]))
    assert "No space left on device. Make room" in log[0]
    assert "keeps values again" in log[-2] and "Read-only file system. Check" in log[-1]


HANGING = """
from pathlib import Path
from batchwell_server.store import breaker
async def main(folder):
    entries = values(2)
    async with opened(folder) as store:
        await fill(store, entries)
        path = file_holding(Path(folder), entries["chunk:5f2c:0"])
        path.unlink()
        os.mkfifo(path)  # Opening it never returns.
        breaker.CALL_SECONDS = 0.2
        assert await held(store, entries) == {}
        breaker.CALL_SECONDS = 1000
        assert await held(store, entries) == {} and not await fill(store, entries)
"""


def test_a_read_that_hangs_is_waited_for_once_and_does_not_keep_the_process_alive(tmp_path):
    [line] = log_of(child(HANGING, tmp_path))
    assert "can't be read" in line and "no answer in 0.2 s" in line


@asynchronous
async def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    entries = values(40, 64 * 1024 - 16)
    keys = list(entries)
    async with opened(tmp_path) as store:
        await fill(store, entries)
        paths = {path.read_bytes()[16:]: path for path in entry_files(tmp_path)}
        for number, value in enumerate(entries.values()):
            set_age(paths[value], 1000 - 20 * number)
        await store.get_each(keys[:3])
    others = [tmp_path / "ab" / ("ab" * 16), tmp_path / "a.jsonl", paths[value].with_name("notes.txt")]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(MIB))
        set_age(path, 5000)
    async with opened(tmp_path, MIB) as store:
        assert store.capacity == MIB
        await fill(store, {"too large": bytes(MIB // 2)})
        await eventually(lambda: sum(path.exists() for path in paths.values()) <= 15)
        assert list(await held(store, [*keys, "too large"])) == keys[:3] + keys[-12:]
    assert all(path.exists() for path in others)


@asynchronous
async def test_many_short_runs_that_each_write_little_keep_to_the_size(tmp_path):
    for run in range(60):
        async with opened(tmp_path, MIB) as store:
            await fill(store, values(1, 40_000, f"run{run}"))
    assert 0.8 * MIB < sum(path.stat().st_size for path in entry_files(tmp_path)) <= MIB


WRITER = """
from batchwell_server.store import store as module
module.CLOSE_SECONDS = 30
async def main(folder, name):
    shared = values(20, 30_000)
    async with opened(folder, 4 << 20) as store:
        for turn in range(10):
            assert await fill(store, shared | values(20, 30_000, f"{name}{turn}"))
            assert (await held(store, shared)).items() <= shared.items()
"""


def test_processes_share_a_folder_and_its_size_and_see_no_partial_entry(tmp_path):
    assert [log_of(process) for process in [child(WRITER, tmp_path, name) for name in "abc"]] == [[]] * 3
    assert 2 * MIB < sum(path.stat().st_size for path in entry_files(tmp_path)) <= 4 * MIB


@pytest.mark.parametrize(
    ("private", "umask", "modes"),
    [(True, 0, {0o700, 0o600}), (True, 0o277, {0o700, 0o600}), (False, 0o002, {0o775, 0o664})],
)
@asynchronous
async def test_a_private_store_is_closed_and_another_follows_the_umask(tmp_path, private, umask, modes):
    before = os.umask(umask)
    try:
        async with opened(tmp_path / "cache/batchwell", MIB, private=private) as store:
            assert await fill(store, values(5))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == modes


@pytest.mark.parametrize(("others", "mode"), [([], 0o700), (["notes.txt"], 0o755)])
@asynchronous
async def test_an_existing_store_is_closed_but_not_a_folder_with_other_uses(tmp_path, others, mode):
    (inner := tmp_path / "batchwell-store").mkdir()
    for name in others:
        (tmp_path / name).touch()
    for folder in (tmp_path, inner):
        folder.chmod(0o755)
    async with opened(tmp_path, private=True) as store:
        await store.put("key", b"value")
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in (tmp_path, inner)] == [mode, 0o700]
