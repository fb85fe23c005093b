"""Real ranks that start at once: forks of a process that has imported the trainers and done nothing else."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

from tests.support.ports import free_port
from tests.support.waiting import wait_until

SLOW_IMPORTS = "lightning trl.trainer.sft_trainer trl.trainer.dpo_trainer tests.support.training"
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
SECONDS = 120


class Launcher:
    """A context manager. `launch(2, function, ...)` gives each rank's result, as torchrun would run them."""

    def __init__(self, address):
        context = multiprocessing.get_context("spawn")
        self._parent = ProcessPoolExecutor(1, context, _prepare, (address,))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._parent.shutdown()

    def __call__(self, world_size, function, *positional, **keywords):
        call = pickle.dumps((function, positional, keywords))
        results = [pickle.loads(one) for one in self._parent.submit(_launch, world_size, call).result()]
        if errors := [result for result in results if isinstance(result, Exception)]:
            # The ranks that waited for a failed one only say that it has gone.
            raise min(errors, key=lambda error: "gloo/transport" in str(error))
        return results


def _prepare(address):
    os.environ.update(ENVIRONMENT, BATCHWELL_ADDRESS=address)
    gc.disable()  # It would make every fork copy all the pages.
    _import(SLOW_IMPORTS.split())


def _import(modules):
    for module in modules:
        if module not in sys.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)


def _launch(world_size, call):
    context, port = multiprocessing.get_context("fork"), free_port()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(world_size)]
        ranks = [
            context.Process(target=_rank, args=(rank, world_size, port, call, file))
            for rank, file in enumerate(files)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + SECONDS
        while (
            running := [rank.sentinel for rank in ranks if rank.is_alive()]
        ) and time.monotonic() < deadline:
            wait(running, timeout=1)
        for rank in ranks:
            rank.kill()
            rank.join()
        if (imported := Path(folder, "0.modules")).exists():
            _import(imported.read_text().split())  # The next ranks will find them ready.
        hung = pickle.dumps(RuntimeError("A rank hung or was killed."))
        return [file.read_bytes() if file.exists() else hung for file in files]


def _rank(rank, world_size, port, call, file):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    os.environ.update({name: str(value) for name, value in numbers.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(file.parent)
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS - 10)  # Where it hangs, if it does.
    function, positional, keywords = pickle.loads(call)
    try:
        result = function(*positional, **keywords)
    except Exception as error:
        error.add_note(traceback.format_exc())
        result = error
    file.write_bytes(pickle.dumps(result))
    file.with_suffix(".modules").write_text(" ".join(sys.modules))
    if not isinstance(result, Exception):
        # Leaving closes connections that a slower rank may still be reading its last collective from.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: len(list(file.parent.glob("*.modules"))) == world_size, SECONDS)
    os._exit(0)
