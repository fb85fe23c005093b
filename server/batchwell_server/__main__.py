"""`python -m batchwell_server` is the `batchwell` command."""

from batchwell_server.cli.app import main

if __name__ == "__main__":
    main()
