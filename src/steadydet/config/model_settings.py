"""Which settings a model uses, so that one it would ignore can be refused."""

from steadydet.config.schema import Config
from steadydet.families.family import ModelName


def heeded_settings(name: ModelName) -> set[str]:
    section = name.family.section
    keys = type(Config.model_fields[section].default).model_fields
    return {f"{section}.{key}" for key in keys if name.accepts(key)}
