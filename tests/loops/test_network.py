"""Each box has a network of its own, whose way out does not lead to the host's loopback."""

import asyncio
import socket

import pytest

from tests.helpers.boxes import box

pytestmark = [pytest.mark.needs("bwrap"), pytest.mark.needs("slirp4netns")]

SEND = """
import contextlib, socket, sys
for address in ("127.0.0.1", "10.0.2.2", "10.0.2.3"):
    for device in (b"", b"tap0"):
        for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(type=kind) as client:
                client.settimeout(0.2)
                client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
                client.connect((address, int(sys.argv[1])))
                client.send(b"here")
for make in (
    lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW),
    lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, 17).setsockopt(0, socket.IP_HDRINCL, 1),
    lambda: socket.socket(socket.AF_INET, 10),
):
    try:
        make()
    except PermissionError:
        print("refused")
"""


async def test_nothing_reaches_the_hosts_loopback():
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(tcp.getsockname())
        async with box(network=True) as runtime:
            result = await runtime.run(["python3", "-c", SEND, str(tcp.getsockname()[1])], {})
        assert result.stdout.split() == ["refused"] * 3, result.stderr
        for server, take in ((tcp, tcp.accept), (udp, lambda: udp.recv(9))):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()


@pytest.mark.parametrize("network", [True, "setup", "setup+grading"])
async def test_a_rollout_that_gave_up_does_not_pass_on_its_siblings_server(network):
    serve = "import os, socket, time; server = socket.create_server(('', 80)); os.fork() or time.sleep(99)"
    grade = ["bash", "-c", "echo > /dev/tcp/127.0.0.1/80"]
    async with box(network=network) as serves, box(network=network) as gave_up:
        await serves.run(["python3", "-c", serve], {})
        graded = await asyncio.gather(serves.run(grade, {}), gave_up.run(grade, {}))
    assert [each.exit_code for each in graded] == [0, 1]
