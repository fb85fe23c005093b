import pytest

from tests.support.hosts import minio
from tests.support.sources import documents, save


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder whose subfolder `data` has files of every kind of division."""
    root = tmp_path_factory.mktemp("corpus")
    names = ["a.jsonl", "b.jsonl.gz", "c.parquet", "sub/d é+#%41.csv", "sub/deep/e.arrow", "sub/f.json"]
    for number, name in enumerate(names):
        save(root / "data" / name, documents(120, 120 * number))
    save(root / "data/empty.jsonl", "")
    save(root / "data/README.md", "# Not data")
    save(root / "private.jsonl", documents(1))
    return root


@pytest.fixture(scope="session")
def store(corpus, tmp_path_factory):
    """minio, with the corpus in its bucket: a client, and the variables that reach it."""
    with minio(tmp_path_factory.mktemp("minio")) as (client, variables):
        for path in corpus.rglob("*.*"):
            client.put_object(Bucket="corpus", Key=str(path.relative_to(corpus)), Body=path.read_bytes())
        client.put_object(Bucket="corpus", Key="data/sub/", Body=b"")
        yield client, variables
