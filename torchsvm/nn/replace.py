"""Swap a network's last linear layer for an SVM head."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from torchsvm.nn.head import SVMHead
from torchsvm.nn.probes import pools_output
from torchsvm.nn.score_tags import reshape_with_tags

# What torchvision, timm and transformers models call their last layer.
CLASSIFIER_NAMES = frozenset(
    {"classifier", "classification_head", "fc", "head", "heads", "last_linear", "score"}
)
# What may follow the classifier in a Sequential without changing the meaning of its scores.
PASS_THROUGH = (nn.Identity, nn.Flatten, nn.Dropout, nn.AdaptiveAvgPool2d)
# Layers that turn scores into probabilities, which can never clear a margin.
SQUASHES = (nn.Softmax, nn.LogSoftmax, nn.Sigmoid)


class PixelwiseSVMHead(SVMHead):
    """An `SVMHead` in the place of a 1x1 convolution: ``(N, features, ...)`` to ``(N, C, ...)``."""

    def forward(self, x: Tensor) -> Tensor:
        scores = super().forward(x.movedim(1, -1))
        return reshape_with_tags(scores, lambda tensor: tensor.movedim(-1, 1))


def replace_head(
    model: nn.Module,
    name: str | None = None,
    *,
    num_classes: int | None = None,
    keep_weights: bool | None = None,
    **head_options: Any,
) -> nn.Module:
    """Put an `SVMHead` in the place of the model's classifier, and return the same model.

    Call it before making the optimiser. The head takes the old layer's device, dtype and mode. A
    softmax layer that follows it in a Sequential is removed.

    Args:
        model: A network that ends in `nn.Linear`, a 1x1 convolution or an `SVMHead`.
        name: The layer's dotted name, as in ``named_modules()``, where it is not plain to see.
        num_classes: Defaults to the old layer's.
        keep_weights: Start from the old weights. The default does so wherever they fit.
        head_options: Passed to `SVMHead`: ``features``, ``strategy``, ``bias``.

    >>> replace_head(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)))[-1]
    SVMHead(in_features=8, num_classes=3)
    """
    name = find_head(model) if name is None else name
    old = _layer_named(model, name)
    in_features, old_classes = _shape(old)
    if num_classes is None and old_classes == 1:
        raise ValueError(f"{name!r} has one output; pass num_classes=2 for a two-class SVM")
    is_pixelwise = isinstance(old, nn.Conv2d | PixelwiseSVMHead)
    if head_options.get("strategy") == "ovo" and (is_pixelwise or pools_output(model, name)):
        raise ValueError(
            f"{type(model).__name__} uses {name!r} at every position, and one-vs-one votes cannot "
            "be pooled or indexed afterwards; choose another strategy"
        )
    options = {"bias": old.bias is not None, "device": old.weight.device, "dtype": old.weight.dtype}
    head = (PixelwiseSVMHead if is_pixelwise else SVMHead)(
        in_features, old_classes if num_classes is None else num_classes, **options | head_options
    )
    fits = head.num_classes == old_classes and _is_plain(head) and _is_plain(old)
    if keep_weights and not fits:
        raise ValueError("keep_weights needs linear heads with a weight row for each same class")
    if fits and keep_weights is not False:
        _take_weights(head, old)
    model.set_submodule(name, head.train(old.training))
    _remove_squashes(model, name)
    _record_classes(model, old_classes, head.num_classes)
    return model


def find_head(model: nn.Module) -> str:
    """The dotted name of the model's classifier layer. Raises ValueError rather than guess."""
    names = {module: name for name, module in model.named_modules()}
    found = [names[layer] for layer in dict.fromkeys(_classifiers(model)) if layer is not model]
    if len(found) == 1:
        return found[0]
    candidates = found or [name for module, name in names.items() if name and _is_layer(module)]
    hint = f"; candidates: {', '.join(map(repr, candidates[-5:]))}" if candidates else ""
    problem = "several classifiers" if found else "no clear classifier"
    raise ValueError(f"{type(model).__name__} has {problem}; pass name= to choose a layer{hint}")


def _classifiers(module: nn.Module) -> list[nn.Module]:
    """The layers that may give this module's output, by its own word, its order or its names."""
    if _is_layer(module):
        return [module]
    if callable(getattr(module, "get_classifier", None)):  # timm
        declared = module.get_classifier()  # type: ignore[operator]
        parts = declared if isinstance(declared, tuple | list) else [declared]
        return [layer for part in parts if part is not None for layer in _classifiers(part)]
    if isinstance(module, nn.Sequential):
        steps = [step for step in module if not isinstance(step, PASS_THROUGH + SQUASHES)]
        return _classifiers(steps[-1]) if steps else []
    children = dict(module.named_children())
    named = [child for name, child in children.items() if name in CLASSIFIER_NAMES]
    named += [child for name, child in children.items() if name.lower().startswith("aux")]
    if not named:
        layers = [child for child in children.values() if any(map(_is_layer, child.modules()))]
        return _classifiers(layers[0]) if len(layers) == 1 else _chain_end(layers)
    return [layer for child in named for layer in _classifiers(child)]


def _chain_end(layers: list[nn.Module]) -> list[nn.Module]:
    """The last of several linear layers, if each one's output is the next one's input."""
    if not layers or not all(isinstance(layer, nn.Linear | SVMHead) for layer in layers):
        return []
    shapes = [_shape(layer) for layer in layers]
    chained = all(before[1] == after[0] for before, after in pairwise(shapes))
    return layers[-1:] if chained and shapes[-1][1] != shapes[-1][0] else []


def _is_layer(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d):
        geometry = (module.kernel_size, module.stride, module.padding, module.groups)
        return geometry == ((1, 1), (1, 1), (0, 0), 1)
    return isinstance(module, nn.Linear | SVMHead)


def _layer_named(model: nn.Module, name: str) -> Any:
    layer = dict(model.named_modules(remove_duplicate=False)).get(name) if name else None
    if layer is None:
        raise ValueError(f"{type(model).__name__} has no layer named {name!r}")
    if not _is_layer(layer):
        raise ValueError(
            f"{name!r} is a {type(layer).__name__}; name a Linear layer or a 1x1 convolution"
        )
    if nn.parameter.is_lazy(layer.weight):
        raise ValueError(f"{name!r} is lazy and has no width yet; run one batch through it first")
    return layer


def _shape(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Conv2d):
        return layer.in_channels, layer.out_channels
    return layer.in_features, layer.out_features


def _is_plain(layer: nn.Module) -> bool:
    """Whether the layer's weight is ``(classes, inputs)`` and acts as in `nn.Linear`."""
    return not isinstance(layer, SVMHead) or (layer.gain is None and layer.strategy != "ovo")


def _take_weights(head: SVMHead, old: Any) -> None:
    """Share the old parameters where possible, so that ties and optimisers still hold."""
    for name in ("weight", "bias"):
        new, kept = getattr(head, name), getattr(old, name)
        if new is None or kept is None:
            continue
        same_form = (kept.shape, kept.dtype, kept.device) == (new.shape, new.dtype, new.device)
        if same_form and isinstance(kept, nn.Parameter):
            setattr(head, name, kept)
        else:
            new.detach().copy_(kept.detach().view_as(new))


def _remove_squashes(model: nn.Module, name: str) -> None:
    """Take out the `SQUASHES` that follow the head."""
    while name:
        parent_name = name.rpartition(".")[0]
        parent = model.get_submodule(parent_name)
        if isinstance(parent, nn.Sequential):
            for index in range(list(parent).index(model.get_submodule(name)) + 1, len(parent)):
                if isinstance(parent[index], SQUASHES):
                    parent[index] = nn.Identity()
                elif not isinstance(parent[index], PASS_THROUGH):
                    return
        name = parent_name


def _record_classes(model: nn.Module, old: int, new: int) -> None:
    """timm and transformers keep their own count of the classes, and save it."""
    for holder in (model, getattr(model, "config", None)):
        for attribute in ("num_classes", "num_labels"):
            if new != old and getattr(holder, attribute, None) == old:
                setattr(holder, attribute, new)
