import pytest

from tests.support.stored import serving_a_copy


@pytest.fixture(scope="session")
def copy():
    with serving_a_copy() as server:
        yield server
