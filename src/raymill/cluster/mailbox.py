"""How workers and their driver talk. `ray.train.report` is a barrier, and far too slow for each step."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import ray

from raymill.engine.callback import Order

# Each call of the mailbox wakes three processes, which stalls a step that trains on all cores.
POLL_SECONDS = 0.5
BRIEF_SECONDS = 0.1  # between looks that cost no call, or while no step runs


@dataclass(frozen=True)
class Question:
    """A result for the scheduler of the trial whose worker posts it."""

    result: dict[str, float]


class Mailbox:
    def __init__(self) -> None:
        self._messages: list[Any] = []
        self._stopping = False
        self._draining: set[str] = set()
        self._orders: dict[int, Order] = {}

    def post(self, message: Any) -> None:
        self._messages.append(message)

    def collect(self, stopping: bool, draining: set[str]) -> list[Any]:
        """For the driver: it says whether all should stop and which nodes are draining, and takes the messages."""
        self._stopping, self._draining = stopping, draining
        messages, self._messages = self._messages, []
        return messages

    def order(self, trial: int, order: Order) -> None:
        self._orders[trial] = order

    def take_order(self, trial: int) -> Order | None:
        return self._orders.pop(trial, None)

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


def ask(mailbox: Any, result: dict[str, float]) -> Order:
    mailbox.post.remote(Question(result))
    while not (order := ray.get(mailbox.take_order.remote(0))):
        time.sleep(BRIEF_SECONDS)
    return cast("Order", order)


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
