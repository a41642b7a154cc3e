"""What a model does with its labels and with its head's output, found by trying it."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

IGNORED_LABEL = -100  # fixed by transformers
# The operations that choose among rows or merge them, as torch.fx names them.
SELECTIONS = frozenset(
    {"getitem", "select", "narrow", "gather", "index_select", "mean", "sum", "max", "amax"}
)


def shifts_labels(model: nn.Module) -> bool | None:
    """Whether a transformers model scores each position against the next label; None if unknown.

    A model that does never reads the first label, so that label alone gives it no loss.
    """
    loss = getattr(_run_on_tokens(model, first_label=True), "loss", None)
    return None if loss is None else not loss > 0


def pools_output(model: nn.Module, name: str) -> bool:
    """Whether the model is seen to return only a selection or a pool of this layer's output."""
    results: list[Tensor] = []
    with model.get_submodule(name).register_forward_hook(lambda *call: results.append(call[2])):
        logits = getattr(_run_on_tokens(model), "logits", None)
    if results and logits is not None:
        return logits is not results[-1]
    with suppress(Exception):  # code that branches on its input cannot be traced
        # The tracer stores constants on the module that it is given.
        graph = _TracerDownTo(name).trace(copy.copy(model))
        calls = graph.find_nodes(op="call_module", target=name)
        return bool(calls) and not any(_gets_out_whole(model, call) for call in calls)
    return False


def _run_on_tokens(model: Any, first_label: bool = False) -> Any:
    """A transformers text model's outputs for one short row, or None if it will not take that."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return None
    tokens = torch.arange(1, 5, device=model.device)[None]
    labels = {"labels": tokens.where(tokens == 1, IGNORED_LABEL)} if first_label else {}
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            return model.eval()(input_ids=tokens, return_dict=True, **labels)
    except Exception:  # it needs images, sound or special tokens too
        return None
    finally:
        for module, mode in modes.items():
            module.training = mode


class _TracerDownTo(fx.Tracer):
    """Runs only the modules that hold the named layer."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not self.name.startswith(module_qualified_name + ".")


def _gets_out_whole(model: nn.Module, node: fx.Node) -> bool:
    """Whether some path takes this value to the model's output, or to a loss, with all its rows."""
    if node.op == "call_module":
        kind = type(model.get_submodule(str(node.target))).__name__
        if "Pool" in kind or "Loss" in kind:
            return "Loss" in kind
    else:
        operation = getattr(node.target, "__name__", str(node.target))
        if operation in SELECTIONS or "pool" in operation:
            return False
    return node.op == "output" or any(_gets_out_whole(model, user) for user in node.users)
