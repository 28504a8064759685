"""Showing one module a changed config, so that it picks our function from one of transformers' interfaces."""

from functools import cache
from typing import Any

#: The name of our functions in those interfaces.
NAME = "rooftile"
#: Our mask function's name in a model that was loaded with FlashAttention. The model's code looks for "flash" in the
#: name.
NAME_FOR_FLASH = "rooftile_flash_masks"


class ConfigView:
    """A config in which some attributes have other values. The config itself does not change."""

    own: Any

    def __init__(self, config: Any, **attributes: Any) -> None:
        # PyTorch 2.11's compiler cannot trace an update of `vars(self)`.
        object.__setattr__(self, "own", config.own if isinstance(config, ConfigView) else config)
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def get_text_config(self, *args: Any, **kwargs: Any) -> Any:
        text = self.own.get_text_config(*args, **kwargs)
        return self if text is self.own else vars(self).get("text_config", text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.own, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.own, name)


def with_config(module: Any, config: ConfigView) -> Any:
    """Return the module under another config, for one call. It shares every other attribute with the module.

    The module itself keeps its config, so other threads do not see this call's.
    """
    alias: Any = object.__new__(_with_config_slot(module.__class__))
    object.__setattr__(alias, "__dict__", module.__dict__)
    object.__setattr__(alias, "config", config)
    return alias


@cache
def _with_config_slot(kind: Any) -> type:
    # A slot is looked up before the shared `__dict__`. transformers finds what a model can record by its `__class__`.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__class__": property(lambda _: kind)}
    return type(kind.__name__, (kind,), {"__slots__": ("config",), **names})
