"""A client that leaves is no error of the server's."""

import asyncio
import logging
import subprocess
import sys

import grpc

from batchwell_server.service.calls import GRPC_LOG, is_worth_logging


def test_grpc_logs_a_bug_but_not_a_send_to_a_client_that_left():
    """In a process of its own, since other tests fork, and `grpc.aio` leaves a thread behind."""
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=100)
    assert done.stdout.split() == ["ExecuteBatchError", "KeyError"], done.stderr
    assert "KeyError: 'a bug'" in done.stderr and "ExecuteBatchError" not in done.stderr


async def flood(request, context):
    """A status rarely fails to be sent. A message that is waiting for room fails alike, and nearly always."""
    while True:
        await context.write(bytes(1 << 20))


async def fail(request, context):
    raise KeyError("a bug")


async def print_what_grpc_reports():
    reported = set()
    logging.basicConfig()
    GRPC_LOG.addFilter(lambda record: reported.add(record.exc_info[0].__name__) or True)
    GRPC_LOG.addFilter(is_worth_logging)
    methods = {one.__name__: grpc.unary_stream_rpc_method_handler(one) for one in (flood, fail)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.http2.bdp_probe", 0)]) as channel:
        while not reported:
            await (call := channel.unary_stream("/test/flood")(b"")).read()
            await asyncio.sleep(0.01)
            call.cancel()
            await asyncio.sleep(0.01)
        await channel.unary_stream("/test/fail")(b"").code()
    await server.stop(0)
    print(*sorted(reported))


if __name__ == "__main__":
    asyncio.run(print_what_grpc_reports())
