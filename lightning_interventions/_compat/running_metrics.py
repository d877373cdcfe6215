"""The epoch's metrics so far, which Lightning leaves out of a checkpoint."""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torchmetrics import Metric

from .checks import require

_LOG_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


def require_running_metrics(trainer: Any) -> None:
    """Checks the names that this module uses, on a logged example."""
    require(trainer, "fit_loop.epoch_loop._results", "_logger_connector._callback_metrics")
    require(trainer, "_logger_connector._first_loop_iter", "_logger_connector._current_fx")
    results = type(trainer.fit_loop.epoch_loop._results)(training=True)
    results.log("hook", "example", torch.zeros(()))
    (result,) = results.values()
    require(result, "has_reset", "meta.sync.should", "meta.sync.rank_zero_only", "meta.reduce_fx")
    require(result.meta, *_LOG_OPTIONS, "metric_attribute")
    require(result, "_update_count", "_forward_cache", "_computed")


def running_metrics(trainer: Any) -> dict[str, Any]:
    """Every torchmetrics Metric of the module, each `self.log` accumulator, and what monitors can see."""
    connector = trainer._logger_connector
    logged = [
        {
            "options": {option: getattr(result.meta, option) for option in (*_LOG_OPTIONS, "metric_attribute")}
            | {
                "reduce_fx": result.meta.reduce_fx.__name__,
                "sync_dist": result.meta.sync.should,
                "rank_zero_only": result.meta.sync.rank_zero_only,
            },
            "state": _state(result),
        }
        for result in trainer.fit_loop.epoch_loop._results.values()
        if not result.has_reset
    ]
    state = {
        "modules": {name: _state(metric) for name, metric in _metrics(trainer).items()},
        "logged": logged,
        "callback_metrics": dict(connector._callback_metrics),
        "loop": (connector._first_loop_iter, connector._current_fx),
    }
    return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().clone())


def restore_running_metrics(trainer: Any, state: dict[str, Any]) -> None:
    device, connector = trainer.strategy.root_device, trainer._logger_connector
    state = apply_to_collection(state, torch.Tensor, lambda tensor: tensor.to(device))
    metrics, results = _metrics(trainer), trainer.fit_loop.epoch_loop._results
    for name in metrics.keys() & state["modules"].keys():
        _load(metrics[name], state["modules"][name])
    for entry in state["logged"]:
        options = entry["options"]
        value = metrics.get(options["metric_attribute"], torch.zeros((), device=device))
        results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **options)
        _load(results[f"{options['fx']}.{options['name']}"], entry["state"])
    connector._callback_metrics.update(state["callback_metrics"])
    connector._first_loop_iter, connector._current_fx = state["loop"]


def _metrics(trainer: Any) -> dict[str, Metric]:
    return {name: module for name, module in trainer.lightning_module.named_modules() if isinstance(module, Metric)}


def _state(metric: Metric) -> dict[str, Any]:
    return metric.metric_state | {"_update_count": metric._update_count, "_forward_cache": metric._forward_cache}


def _load(metric: Metric, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(metric, name, value)
    metric._computed = None
