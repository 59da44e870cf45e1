import shutil
import socket
import subprocess

import pytest

from tests.support import free_port, until

SERVER = shutil.which("valkey-server") or shutil.which("redis-server")


class Valkey:
    """A real server, which keeps nothing when it stops."""

    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        command = [SERVER, "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        until(self.listens)

    def listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def valkey():
    if SERVER is None:
        pytest.skip("there is no valkey-server or redis-server on the PATH")
    server = Valkey()
    yield server
    server.stop()
