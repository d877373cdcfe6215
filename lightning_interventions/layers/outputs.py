"""Finds the layers and activations that give a model's output, without running the model.

Each `forward` is traced on its own, with its children left unopened. Where one cannot be traced, or a child is
called from elsewhere, such as `training_step`, the order in which the children were registered decides.
"""

import inspect
import re
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

from torch import fx, nn

from lightning_interventions.reproducibility.preserve import random_state, set_random_state

from .kinds import is_activation, is_layer
from .names import plain_name

# These set an output's range. An unbounded one at the end of a part is more likely to feed another part.
_BOUNDED = nn.Sigmoid | nn.Tanh | nn.Softplus | nn.Hardsigmoid | nn.Softsign
_MAX_BRANCHES = 16
_FEEDS_ANOTHER_PART = re.compile("enc|backbone|body|trunk|feature|stem", re.IGNORECASE)
_JOINS = ("cat", "stack", "loss", "entropy")
_REDUCTIONS = ("pool", "mean", "sum")


@dataclass
class Outputs:
    layers: set[nn.Module] = field(default_factory=set)
    """Those with no other layer between them and the output."""
    activations: set[nn.Module] = field(default_factory=set)
    """Those whose values are the output, apart from reshaping and scaling."""
    also_hidden: set[nn.Module] = field(default_factory=set)
    """The activations among them that are called for hidden units too."""


def find_outputs(model: nn.Module) -> Outputs:
    found = Outputs()
    if _has_layer(model):
        _visit(model, found, certain=True, direct=True)
    return found


def _visit(module: nn.Module, found: Outputs, certain: bool, direct: bool) -> bool:
    """Note what gives the output of `module`, and return whether the search ends in it.

    Its output is `certain` to be the model's, or only may be; and `direct` if nothing pools or merges it.
    """
    if is_activation(module):
        is_output = certain or isinstance(module, _BOUNDED)
        if is_output and direct:
            found.activations.add(module)
        return not is_output
    if is_layer(module):
        found.layers.add(module)
        return True
    children = dict(module.named_children())
    if len(children) == 1 and not plain_name(f"{next(iter(children))}."):  # torch.compile's wrapper
        return _visit(next(module.children()), found, certain, direct)
    graphs = _traces(module) if children else []
    called = {
        node: module.get_submodule(node.target) for graph in graphs for node in graph.find_nodes(op="call_module")
    }
    reached = {part for each in called.values() for part in each.modules()}
    unseen = [child for child in children.values() if reached.isdisjoint(child.modules())]
    certain = certain and bool(graphs) and not any(map(_has_layer, unseen))
    ends = {node for graph in graphs for node, is_end in _walk_back(graph, module, found, certain, direct) if is_end}
    for node, child in called.items():
        if child in found.activations and node not in ends:
            (found.also_hidden.add if certain else found.activations.discard)(child)
    _guess(module, unseen, found, direct, has_forward=not graphs and type(module).forward is not nn.Module.forward)
    return _has_layer(module)


def _walk_back(
    graph: fx.Graph, module: nn.Module, found: Outputs, certain: bool, direct: bool
) -> Iterator[tuple[fx.Node, bool]]:
    """The nodes from the output back to the last layers, each with whether it reaches the output directly."""
    pending, seen = [(node, direct) for node in graph.nodes if node.op == "output"], set()
    while pending:
        node, is_direct = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        yield item
        name, sources = (
            str(getattr(node.target, "__name__", node.target)),
            list(filter(_is_values, node.all_input_nodes)),
        )
        if node.op == "call_module":
            child = module.get_submodule(name)
            if _visit(child, found, certain, is_direct):
                continue
            name = "pool" if is_activation(child) else type(child).__name__  # an output has one activation
        merges = len(sources) > 1 and node.op != "output" and not any(word in name.lower() for word in _JOINS)
        is_direct = is_direct and not merges and not any(word in name.lower() for word in _REDUCTIONS)
        pending += [(source, is_direct) for source in sources]


def _guess(module: nn.Module, unseen: list[nn.Module], found: Outputs, direct: bool, has_forward: bool) -> None:
    """Go by the order of registration for children whose calls were not traced."""
    names, children = [name for name, _ in module.named_children()], list(module.children())
    last = max((index for index, child in enumerate(children) if _has_layer(child)), default=-1)
    has_hidden_activation = any(is_activation(m) and not isinstance(m, _BOUNDED) for m in module.modules())
    is_one_network = has_forward and not hasattr(module, "training_step")
    for child in unseen:
        is_part = not is_one_network and not is_layer(child) and _has_layer(child)
        is_network = is_part and not _FEEDS_ANOTHER_PART.search(names[children.index(child)])
        if children.index(child) >= last or is_network or (is_activation(child) and has_hidden_activation):
            _visit(child, found, certain=False, direct=direct)


def _has_layer(module: nn.Module) -> bool:
    return any(map(is_layer, module.modules()))


def _is_values(node: fx.Node) -> bool:
    """Whether the node is computed from the input's values, and not from a parameter or a shape alone."""
    if node.op == "get_attr" or node.target in ("size", "dim", getattr):
        return node.target is getattr and node.args[1] not in ("shape", "ndim", "dtype", "device")
    return (
        node.op in ("placeholder", "call_module")
        or len(sources := node.all_input_nodes) > 1
        or (bool(sources) and _is_values(sources[0]))
    )


class _Shallow(fx.Tracer):
    """At each branch on a tensor it takes the next of `choices`, and then `default`."""

    proxy_buffer_attributes = True

    def __init__(self, choices: list[bool], default: bool) -> None:
        super().__init__()
        self.taken: list[bool] = []
        self._choices = chain(choices, repeat(default, _MAX_BRANCHES))

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def to_bool(self, obj: Any) -> bool:
        self.taken.append(next(self._choices))
        return self.taken[-1]


def _traces(module: nn.Module) -> list[fx.Graph]:
    """The graphs with every branch skipped and with every branch taken, as far as `forward` allows either."""
    generators, graphs = random_state(), []
    arguments = inspect.signature(type(module).forward).parameters.values()
    defaults = {each.name: each.default for each in arguments if isinstance(each.default, bool | None)}
    for default in (False, True):
        tracer = _Shallow([], default)
        for _ in range(_MAX_BRANCHES):
            try:
                graphs.append(tracer.trace(_stand_in(module), defaults))
                break
            except Exception:  # a forward pass may fail on symbolic values in any way, as at a check of its input
                if default not in tracer.taken:
                    break
                last = max(index for index, choice in enumerate(tracer.taken) if choice == default)
                tracer = _Shallow([*tracer.taken[:last], not default], default)
        if not tracer.taken:
            break
    set_random_state(generators)
    return graphs


def _stand_in(value: Any) -> Any:
    """A copy that shares the tensors, so that what a traced `forward` stores does not stay on the model."""
    if isinstance(value, nn.Module):
        clone = object.__new__(type(value))
        vars(clone).update({name: _stand_in(item) for name, item in vars(value).items()})
        return clone
    if isinstance(value, dict | list | set):
        value = copy(value)
        if isinstance(value, dict):
            value.update({key: _stand_in(item) for key, item in value.items() if isinstance(item, nn.Module)})
    return value
