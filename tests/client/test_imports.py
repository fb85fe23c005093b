import subprocess
import sys

import grpc
import pytest

import batchwell
from batchwell._connect.status import to_error, to_status


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_what_the_server_and_the_command_line_use_imports_no_torch():
    modules = """errors v1.service_pb2_grpc _describe.spec _connect.status _connect.connection
        _connect.private_server _expand.encodings _expand.origins"""
    imports = "; ".join(f"import batchwell.{name}" for name in modules.split())
    assert (
        run(f"import sys; {imports}; print({{'torch', 'batchwell_server'}} & set(sys.modules))") == "set()\n"
    )


def test_without_torch_the_dataset_says_what_to_install():
    code = """
import sys; sys.modules["torch"] = None
try: from batchwell import Batch
except ImportError as error: print(error)
"""
    assert "pip install torch" in run(code)


def test_every_public_name_exists_and_no_other_is_made_up():
    assert [getattr(batchwell, name).__name__ for name in batchwell.__all__] == batchwell.__all__
    assert not hasattr(batchwell, "Dataset")


@pytest.mark.parametrize("name", [name for name in batchwell.__all__ if name.endswith("Error")])
def test_an_error_keeps_its_class_across_the_wire(name):
    kind = getattr(batchwell, name)
    error = to_error(to_status(kind("why")), "why")
    assert type(error) is kind and "why" in str(error)


def test_a_refused_token_is_an_access_error():
    assert type(to_error(grpc.StatusCode.UNAUTHENTICATED, "")) is batchwell.AccessError
