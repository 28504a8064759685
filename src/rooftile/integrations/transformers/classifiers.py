"""The patch for a sequence classifier, such as a reward model.

Such a model reads one position of each row. The patch tells the decoder which, so that it may skip the padding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations import peft
from rooftile.integrations.compat import _modules, _origins, _transformers, _trl
from rooftile.integrations.transformers import forwards, readers, trials
from rooftile.integrations.transformers.assumptions import Code
from rooftile.integrations.transformers.calls import Signature
from rooftile.integrations.transformers.config_view import ConfigView
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited

# The trial's token ids, in which 0 is padding. The trial's mask contradicts them, to show which the model follows.
_ROWS = [[3, 4, 5, 6], [3, 4, 0, 0], [0, 0, 3, 4], [3, 0, 4, 0], [0, 0, 0, 0]]


class ClassifierPatch(forwards.Patch):
    dormant = True

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.signature, self.code = Signature(model), Code(type(model))

    def forward(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not forwards.in_use(model):
            return self.original(model)(*args, **kwargs)
        arguments = self.signature.bind(args, kwargs)
        if not isinstance(mask := arguments.get("attention_mask"), Tensor) or mask.dim() != 2:
            return self.original(model)(*args, **kwargs)
        ids, trains = arguments.get("input_ids"), model.training and arguments.get("labels") is not None
        if len(args) < 3 and (trains or _trl.called_for_rewards()) and readers.only_config_caches(model, kwargs):
            kwargs["use_cache"] = False
        padding = None if ids is None else getattr(model.config.get_text_config(), "pad_token_id", None)
        labels = _read_positions(mask if ids is None else ids, padding).long() * 100 - 100
        with readers.announced(readers.ModelCall(model, (labels,), self._leak(model, arguments))):
            return self.original(model)(*args, **kwargs)

    def _leak(self, model: Any, arguments: dict[str, Any]) -> str | None:
        if self.code.changed(model) or self.previous is not None:
            return "the classifier's code has changed, and may read a padded position"
        if isinstance(peft.projection_of(model.score), str):
            return "its score has a hook or is not a plain Linear, and so may read a padded position"
        if arguments.get("labels") is not None and not _origins.is_library_code(model.loss_function):
            return "its loss gets the scores of padded positions"
        return None


def _read_positions(ids: Tensor, padding: int | None) -> Tensor:
    """Mark each row's last token that is not the padding token."""
    columns = torch.arange(ids.shape[-1], device=ids.device).expand(ids.shape)
    return columns == (columns if padding is None else columns * (ids != padding)).amax(-1, keepdim=True)


def _reads_only_those(model: Any, padding: int | None, with_ids: bool) -> bool:
    """Whether the model reads only the `_read_positions`. It is run on a backbone that returns NaN everywhere else."""
    from transformers.modeling_outputs import BaseModelOutputWithPast

    ids = torch.tensor(_ROWS if padding is not None else _ROWS[1:2], device="cpu")
    hidden = trials.sample(*ids.shape, 1).where(
        _read_positions(ids, padding if with_ids else None)[..., None], torch.nan
    )
    backbone = trials.Stub(lambda *_: BaseModelOutputWithPast(last_hidden_state=hidden))
    replica = trials.replica(model, {model.base_model_prefix: backbone, "score": trials.Stub(torch.sin)})
    text = model.config.get_text_config()
    outer = {"pad_token_id": padding} if text is model.config else {"pad_token_id": 3}
    replica.config = ConfigView(model.config, **outer, text_config=ConfigView(text, pad_token_id=padding))
    tokens = {"input_ids": ids} if with_ids else {"inputs_embeds": hidden.nan_to_num()}
    run = partial(trials.run, replica.forward, attention_mask=1 - ids.sign(), return_dict=True, **tokens)
    with _transformers.without_warnings_of(type(model).forward):
        return not any(isinstance(x, Tensor) and x.isnan().any() for x in run().values())


def is_classifier(module: Module) -> bool:
    named = any("ForSequenceClassification" in kind.__name__ for kind in type(module).__mro__)
    return named and "score" in _modules.children(module) and _origins.is_library_code(type(module).forward)


def _probe(model: Module, request: Request) -> ClassifierPatch:
    trials.require_own_forward(model)
    if not all(_reads_only_those(model, *case) for case in [(0, True), (None, True), (0, False)]):
        raise Unsuited("it reads other positions than each row's last token")
    return ClassifierPatch(model)


RULE = Rule("unpad", is_classifier, _probe, optional=True)
