import pytest

from tests.support.redis import Redis
from tests.support.servers import Server


@pytest.fixture(scope="session")
def forgetful(server):
    """Another replica over the same files, with one worker and no room for windows.

    After `forgetful.redis.client.flushall()` it has to compute everything again.
    """
    with (
        Redis() as redis,
        Server(
            "--redis",
            redis.url,
            "--workers",
            1,
            "--memory",
            1,
            "--transforms",
            server.transforms,
            data_root=server.data_root,
        ) as replica,
    ):
        replica.redis = redis
        yield replica
