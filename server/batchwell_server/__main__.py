"""The `batchwell` command, which is also `python -m batchwell_server`."""

import sys

from batchwell_server.service.programs import LOADER
from batchwell_server.workers.child import start_child
from batchwell_server.workers.tuning import tune_process


def main() -> None:
    loader = None
    if sys.argv[1:2] in (["serve"], ["private"]):
        # The first batch waits longest for the loader, so that starts before anything slow is imported.
        loader = start_child(LOADER)
        tune_process()
    from batchwell_server.cli import app

    app.main(loader)


if __name__ == "__main__":
    main()
