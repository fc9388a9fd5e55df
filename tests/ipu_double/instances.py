"""PopDist's instances as processes on loopback, and a stand-in for `poprun` that starts one.

python -m tests.ipu_double.instances PORT INDEX INSTANCES REPLICAS IPUS_PER_REPLICA FLAG ...
"""

import socket
import sys
import time
from multiprocessing.connection import Client, Connection, wait

import numpy as np
import tensorflow as tf

from tests import deadlines


class Instances:
    """Instance 0 takes each collective's values from the others, and answers with all of them."""

    def __init__(self, port=None, index=0, count=1):
        self.index, self.count, self._peers = index, count, []
        address, deadline = ("127.0.0.1", port), time.monotonic() + deadlines.SECONDS
        if count > 1 and not index:
            with socket.create_server(address) as server:
                self._peers = [_accepted(server) for _ in range(1, count)]
        while index and not self._peers:
            try:
                self._peers = [Client(address)]
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def add(self, value):
        values = self._gathered("sum", value)
        return np.asarray(sum(values), values[0].dtype)

    def broadcast(self, value):
        return self._gathered("broadcast", value)[0]

    def _gathered(self, kind, value):
        offers = [(self.index, kind, np.asarray(value))]
        if self.index:
            self._peers[0].send(offers[0])
            offers = _received(self._peers[0])
        else:
            offers = sorted(offers + [_received(peer) for peer in self._peers], key=lambda x: x[0])
            for peer in self._peers:
                peer.send(offers)
        if len({(kind, x.shape, x.dtype) for _, kind, x in offers}) > 1:
            raise tf.errors.UnknownError(None, None, "The instances are in different collectives.")
        return [x for _, _, x in offers]


def _accepted(server):
    _wait_to_read(server)
    return Connection(server.accept()[0].detach())


def _received(peer):
    _wait_to_read(peer)
    return peer.recv()


def _wait_to_read(source):
    if not wait([source], deadlines.SECONDS):
        raise TimeoutError("Another instance has not answered.")


def main():
    from ipu_train import cli
    from tests.ipu_double import install, machine

    port, index, count, replicas, ipus = map(int, sys.argv[1:6])
    install()
    machine.poprun, machine.instances = (replicas, ipus), Instances(port, index, count)
    sys.exit(cli.main(sys.argv[6:]))


if __name__ == "__main__":
    main()
