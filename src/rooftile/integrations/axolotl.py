"""A plugin for Axolotl, which loads it by this name: `rooftile.integrations.axolotl.RooftilePlugin`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel, field_validator

from rooftile.integrations.trainer import RooftileCallback

__all__ = ["RooftilePlugin"]


class RooftileArgs(BaseModel):
    """What the plugin adds to Axolotl's config."""

    #: Keywords of `RooftileCallback`.
    rooftile: dict[str, bool | int | str | None] | None = None

    @field_validator("rooftile")
    @classmethod
    def _known_to_patch(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            RooftileCallback(**options or {})
        except (TypeError, ValueError) as error:
            raise ValueError(f"rooftile.patch {error}") from error
        return options


class RooftilePlugin(BasePlugin):  # type: ignore[misc]
    def register(self, cfg: dict[str, Any]) -> None:
        options = cfg.get("rooftile")
        options = options if isinstance(options, dict) else {}
        if options.get("attention", True):
            # With sample packing, Axolotl would replace SDPA with its own function, and our attention would not run.
            cfg.setdefault("sdpa_varlen", False)
        if options.get("lora", True):
            # Unless one of its LoRA switches is set, Axolotl turns them all on, and they would take the place of ours.
            cfg.setdefault("lora_mlp_kernel", False)

    def get_input_args(self) -> str:
        return f"{__name__}.{RooftileArgs.__name__}"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        RooftileCallback(**cfg.rooftile or {}).attach(trainer)
