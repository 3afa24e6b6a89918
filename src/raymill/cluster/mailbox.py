"""How workers and their driver talk. `ray.train.report` is a barrier, and far too slow for each step."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

POLL_SECONDS = 0.2


class Mailbox:
    def __init__(self) -> None:
        self._messages: list[Any] = []
        self._stopping = False
        self._draining: set[str] = set()

    def post(self, message: Any) -> None:
        self._messages.append(message)

    def collect(self, stopping: bool, draining: set[str]) -> list[Any]:
        """For the driver: it says whether all should stop and which nodes are draining, and takes the messages."""
        self._stopping, self._draining = stopping, draining
        messages, self._messages = self._messages, []
        return messages

    def must_stop(self, node: str) -> bool:
        return self._stopping or node in self._draining


@contextmanager
def open_mailbox() -> Iterator[Any]:
    """On the driver's node, which a run cannot outlive anyway."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    mailbox = ray.remote(num_cpus=0, label_selector=here)(Mailbox).remote()
    try:
        yield mailbox
    finally:
        ray.kill(mailbox)


@contextmanager
def stop_orders(mailbox: Any) -> Iterator[threading.Event]:
    """Set once this worker is to save and stop."""
    ordered, done = threading.Event(), threading.Event()
    node = ray.get_runtime_context().get_node_id()

    def watch() -> None:
        try:
            while not ray.get(mailbox.must_stop.remote(node)):
                if done.wait(POLL_SECONDS):
                    return
        except ray.exceptions.RayActorError:
            pass  # the driver has gone
        ordered.set()

    threading.Thread(target=watch, name="raymill-orders", daemon=True).start()
    try:
        yield ordered
    finally:
        done.set()
