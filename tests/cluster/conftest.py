"""`make cluster-test`: real nginx, Slurm and Prometheus, on hosts that are network namespaces."""

import pytest

from tests.support.network import Network, NoNamespacesError


@pytest.fixture(scope="session")
def namespaces():
    try:
        with Network():
            pass
    except NoNamespacesError as error:
        pytest.skip(str(error))
