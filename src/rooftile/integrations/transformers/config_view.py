"""How one module reaches our function in one of transformers' interfaces, which it picks by a name in its config."""

from typing import Any

#: Of our functions in those interfaces.
NAME = "rooftile"


class ConfigView:
    """A config, but for some attributes. One module has it for one call, so no shared config changes."""

    own: Any

    def __init__(self, config: Any, **attributes: Any) -> None:
        # PyTorch 2.11's compiler cannot trace an update of `vars(self)`.
        object.__setattr__(self, "own", config.own if isinstance(config, ConfigView) else config)
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.own, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.own, name)
