"""A real Valkey cluster and a real Sentinel, each through the loss of its master."""

import contextlib
import subprocess
from contextlib import ExitStack, closing

import pytest
import redis

from tests.store.conftest import SERVER
from tests.support import chunks, free_port, names, until
from weaver import Weaver
from weaver.api import runtime_of
from weaver.errors import SettingsError

pytestmark = pytest.mark.slow

STREAM = "weaver:1:default"
PASSWORD = "a password"


@pytest.fixture
def start(tmp_path):
    if SERVER is None:
        pytest.skip("there is no valkey-server or redis-server on the PATH")
    with ExitStack() as stack:

        def node(*lines, options=(), password=None):
            port = free_port()
            folder = tmp_path / str(port)
            folder.mkdir()
            (folder / "conf").write_text("\n".join([f"port {port}", "bind 127.0.0.1", *lines]))
            process = subprocess.Popen(
                [SERVER, "conf", *options], cwd=folder, stdout=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            client = stack.enter_context(redis.Redis(port=port, password=password, protocol=2))
            client.port, client.process = port, process
            eventually(client.ping)
            return client

        yield node


def eventually(condition):
    def holds():
        with contextlib.suppress(redis.RedisError, LookupError):
            return condition()

    until(holds, 60)


def is_copied(replica):
    return replica.info("replication")["master_link_status"] == "up"


def shares_through(url, master):
    with closing(Weaver(store=url)) as one, closing(Weaver(store=url)) as other:
        one.reorder(chunks("ab"))
        until(lambda: names(other.plan(chunks("ba")).chunks) == "ab")
        master.process.kill()
        until(lambda: not runtime_of(other).store.current)
        assert names(one.reorder(chunks("ba"))) == "ab"

        def arrives():
            one.reorder(chunks("cd"))
            return names(other.plan(chunks("dc")).chunks) == "cd"

        until(arrives, 60)
        one.forget(chunks("c"))
        until(lambda: names(other.plan(chunks("dc")).chunks) == "dc")


def test_a_cluster(start):
    quick = 'save ""', "repl-diskless-sync-delay 0", "cluster-node-timeout 1500"
    lines = *quick, "cluster-enabled yes", "cluster-replica-validity-factor 0"
    buses = [free_port() for _ in range(4)]
    *masters, replica = nodes = [start(*lines, f"cluster-port {bus}") for bus in buses]
    for number, master in enumerate(masters):
        master.execute_command("CLUSTER ADDSLOTS", *range(number, 16384, 3))
    for node in nodes[1:]:
        node.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])
    owner = masters[redis.crc.key_slot(STREAM.encode()) % 3]
    eventually(
        lambda: replica.execute_command("CLUSTER REPLICATE", owner.execute_command("CLUSTER MYID"))
    )
    for node in nodes:
        eventually(lambda node=node: node.cluster("info")["cluster_state"] == "ok")
        eventually(lambda node=node: "slave" in str(node.cluster("nodes")))
    eventually(lambda: is_copied(replica))
    other = next(each for each in masters if each is not owner)
    shares_through(f"redis://127.0.0.1:{other.port}", owner)


@pytest.mark.parametrize("form", ["listed", "plain"])
def test_a_sentinel(start, form):
    password = PASSWORD if form == "listed" else None
    lines = ['save ""', "repl-diskless-sync-delay 0"]
    lines += [f'{name} "{password}"' for name in ("requirepass", "masterauth") if password]
    master = start(*lines, password=password)
    replica = start(*lines, f"replicaof 127.0.0.1 {master.port}", password=password)
    eventually(lambda: is_copied(replica))
    watching = [f"monitor main 127.0.0.1 {master.port} 1", "down-after-milliseconds main 1500"]
    watching += [f'auth-pass main "{password}"'] if password else []
    sentinel = start(*(f"sentinel {line}" for line in watching), options=["--sentinel"])
    eventually(lambda: sentinel.sentinel_slaves("main")[0]["master-link-status"] == "ok")
    urls = {
        "listed": f"valkey+sentinel://:a%20password@127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main/1",
        "plain": f"redis://127.0.0.1:{sentinel.port}",
    }
    shares_through(urls[form], master)


@pytest.mark.parametrize("url", ["redis+sentinel:///main", "redis+sentinel://host:port/main"])
def test_a_list_of_sentinels_that_cannot_be_read_is_refused(url):
    with pytest.raises(SettingsError, match="sentinel://"):
        Weaver(store=url)
