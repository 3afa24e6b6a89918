"""A run as Ray Tune's `Trainable`. The loop runs in a thread, and stands still while the scheduler decides."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from ray import tune

from raymill.engine.callback import Order

type Result = dict[str, Any]


class Trial:
    def run(self, ask: Callable[[Result], Order]) -> Result:
        """Trains, and gives each result on the way to `ask`. Unless the last says `done`, it is called again."""
        raise NotImplementedError

    def save(self, folder: str) -> None:
        """Fills a checkpoint of Tune's. A sweep's trials leave it empty, as they resume from their own folders."""

    def load(self, folder: str) -> None:
        pass


class _Trainable(tune.Trainable):
    make: Callable[[dict[str, Any], str], Trial]

    def setup(self, config: dict[str, Any]) -> None:
        self._trial, self._waiting = self.make(config, self.trial_id), False
        self._orders: SimpleQueue[Order] = SimpleQueue()
        self._news: SimpleQueue[tuple[Result | BaseException, bool]] = SimpleQueue()

    def _ask(self, result: Result) -> Order:
        self._news.put((result, True))
        return self._orders.get()

    def _run(self) -> None:
        try:
            self._news.put((self._trial.run(self._ask), False))
        except BaseException as error:
            self._news.put((error, False))

    def _tell(self, order: Order) -> Result:
        if self._waiting:
            self._orders.put(order)
        else:
            threading.Thread(target=self._run, name="raymill-trial", daemon=True).start()
        result, self._waiting = self._news.get()
        if isinstance(result, BaseException):
            raise result
        return result

    def step(self) -> Result:
        return self._tell("go")

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self._waiting:
            self._tell("save")
        self._trial.save(checkpoint_dir)

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self.cleanup()
        self._trial.load(checkpoint_dir)

    def cleanup(self) -> None:
        while self._waiting:
            self._tell("leave")

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True


def trainable_class(make: Callable[[Result, str], Trial], request: Callable[[Result], list[dict[str, float]]]) -> type:
    """`make` takes Tune's config and the trial's id. `request` gives the bundles of a trial with that config."""
    resources = staticmethod(lambda config: tune.PlacementGroupFactory(request(config)))
    return type("raymill", (_Trainable,), {"make": staticmethod(make), "default_resource_request": resources})
