"""The `datasets` argument: Ray Datasets in place of `data.path` and `data.val_path`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raymill import storage
from raymill.config import Config
from raymill.config.loading import flatten, set_key, validate
from raymill.config.schema import Location, Section
from raymill.errors import InputError
from raymill.run.folder import RunFolder

_KEYS = {"train": "path", "val": "val_path"}


class _Output(Section):
    output: Location


@dataclass(frozen=True)
class Datasets:
    given: Mapping[str, Any]
    named: str | None = None  # the config's own `data.path`

    @classmethod
    def into(cls, values: dict[str, Any], given: Mapping[str, Any] | None) -> "Datasets":
        """Points a config's values at the shards that the Datasets will have."""
        if given is None:
            return cls({})
        if not isinstance(given, Mapping) or given.keys() - _KEYS.keys():
            raise InputError('datasets: should be {"train": dataset}, {"val": dataset} or both in one')
        named = flatten(values).get("data.path")
        folder = RunFolder(validate(_Output, {key: values[key] for key in values.keys() & {"output"}}).output).shards
        for name in given:
            set_key(values, f"data.{_KEYS[name]}", storage.join(folder, name))
        return cls(given, storage.resolve(named) if isinstance(named, str | os.PathLike) else None)

    def store(self, config: Config, say: Callable[[str], None]) -> None:
        """For the process that holds the output folder."""
        if not self.given:
            return
        from raymill.cluster import session, shards

        with session.connect():
            for name, dataset in self.given.items():
                if notice := shards.store(dataset, name, config, self.named):
                    say(notice)
