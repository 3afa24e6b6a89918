"""The typed config, and how it is read from YAML and `key=value` overrides."""

from raymill.config.schema import Config, Data, Location, Model, Scale, Section, Train

__all__ = ["Config", "Data", "Location", "Model", "Scale", "Section", "Train"]
