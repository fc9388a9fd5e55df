"""Merging defaults, recipes and flags into `Settings`, and checking that they agree."""

from __future__ import annotations

import reprlib
from typing import Any, Mapping, Sequence

from ipu_train.batch_config import BatchConfig
from ipu_train.config.parameters import NORM_KEYS, OPTIMIZER_KEYS, SCHEDULE_KEYS
from ipu_train.config.recipes import Given, Layer
from ipu_train.config.settings import OPTIONS, Settings
from ipu_train.errors import UserError, suggestion

_COUNT, _GLOBAL = "gradient-accumulation-count", "global-batch-size"
_PARAMETERS = {
    "optimizer": ("optimizer-params", OPTIMIZER_KEYS),
    "lr-schedule": ("lr-schedule-params", SCHEDULE_KEYS),
}


def resolve(layers: Sequence[Layer]) -> Settings:
    """Later layers win."""
    values = {name: option.default for name, option in OPTIONS.items()}
    for layer in layers:
        _overlay(values, {name: _parse(name, given) for name, given in layer.items()})
    batch = _batch(values)
    values[_COUNT], values[_GLOBAL] = batch.gradient_accumulation_count, batch.global_batch_size
    settings = Settings(**{OPTIONS[name].attribute: value for name, value in values.items()})
    _check_optimizer(settings)
    _check_model(settings)
    _check_run(settings)
    return settings


def _parse(name: str, given: Given) -> Any:
    if name not in OPTIONS:
        hint = suggestion(name, OPTIONS) or " --help lists the options."
        if isinstance(given.raw, dict) and set(given.raw) & set(OPTIONS):
            hint = f" For a file of many recipes, use --config-path FILE --config {name}."
        raise UserError(f"{given.where}: unknown option {name}.{hint}")
    option = OPTIONS[name]
    if option.default is None and (given.raw is None or given.raw in ("null", "None")):
        return None
    try:
        return option.parse(given.raw)
    except ValueError as error:
        shown = "empty" if given.raw is None else reprlib.repr(given.raw)
        reason = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise UserError(f"{given.where}: {name} cannot be {shown}: {reason}") from None


def _overlay(values: dict[str, Any], layer: Mapping[str, Any]) -> None:
    """Applies a layer, dropping whatever it makes stale in the layers below."""
    sizes = {name: layer.get(name) for name in (_COUNT, _GLOBAL)}
    if any(sizes.values()):
        values.update(sizes)
    elif {"micro-batch-size", "num-replicas"} & set(layer) and values[_GLOBAL]:
        values[_COUNT] = None
    if {"initial_learning_rate", "values", "rates"} & set(layer.get("lr-schedule-params", ())):
        values["learning-rate"] = None
    if layer.get("model-name", "spiking_resnet") != "spiking_resnet":
        values["spiking-params"] = None
    elif layer.get("spiking-params") and values["spiking-params"]:
        layer = {**layer, "spiking-params": {**values["spiking-params"], **layer["spiking-params"]}}
    if layer.get("loss-scaling"):
        values["auto-loss-scaling"] = False
    elif layer.get("auto-loss-scaling"):
        values["loss-scaling"] = 0.0
    if "pipeline-splits" in layer or layer.get("pipeline-stages"):
        before = values["pipeline-stages"] or len(values["pipeline-splits"]) + 1
        stages = layer.get("pipeline-stages") or len(layer["pipeline-splits"]) + 1
        values["pipeline-splits"], values["pipeline-stages"] = (), None
        if stages != before:
            values["device-mapping"] = ()
            if len(values["available-memory-proportion"]) not in (1, 2 * stages):
                values["available-memory-proportion"] = ()
            if stages == 1:
                values["recomputation"] = values["pipeline-validation-model"] = False
    for choice, (parameters, keys) in _PARAMETERS.items():
        if choice in layer:
            taken = keys[layer[choice]]
            values[parameters] = {k: v for k, v in values[parameters].items() if k in taken}
    values.update({name: value for name, value in layer.items() if name not in sizes})


def _batch(values: Mapping[str, Any]) -> BatchConfig:
    size, replicas, count = values["micro-batch-size"], values["num-replicas"], values[_COUNT]
    if count is None:
        return BatchConfig(size, replicas, global_batch_size=values[_GLOBAL])
    batch = BatchConfig(size, replicas, count)
    if values[_GLOBAL] not in (None, batch.global_batch_size):
        raise UserError(
            f"{_GLOBAL} is {values[_GLOBAL]}, but micro-batch-size {size} x num-replicas "
            f"{replicas} x {_COUNT} {count} is {batch.global_batch_size}. Give only one of the two."
        )
    return batch


def _check_keys(option: str, given: Mapping[str, Any], choice: str, taken: Sequence[str]) -> None:
    for key in given:
        if key not in taken:
            raise UserError(f"{option}: {choice} does not take {key}, only {', '.join(taken)}.")


def _check_optimizer(settings: Settings) -> None:
    rule, schedule = settings.optimizer_params, settings.lr_schedule_params
    _check_keys("optimizer-params", rule, settings.optimizer, OPTIMIZER_KEYS[settings.optimizer])
    _check_keys(
        "lr-schedule-params", schedule, settings.lr_schedule, SCHEDULE_KEYS[settings.lr_schedule]
    )
    if "base_decay_exponent" in rule:
        if "rho" in rule:
            raise UserError("optimizer-params: give rho or base_decay_exponent, not both.")
        if 2 ** rule["base_decay_exponent"] * settings.global_batch_size > 1:
            raise UserError(
                "optimizer-params: rho = 1 - 2^base_decay_exponent x global batch is negative. "
                "Lower base_decay_exponent."
            )
    if settings.lr_schedule == "stepped":
        boundaries, rates = schedule.get("boundaries", ()), schedule.get("values", ())
        if len(rates) != len(boundaries) + 1 or list(boundaries) != sorted(set(boundaries)):
            raise UserError(
                "lr-schedule-params: stepped needs rising boundaries, and one more of values."
            )
    elif settings.lr_schedule == "lookup":
        if not schedule.get("rates"):
            raise UserError("lr-schedule-params: lookup needs rates, a list of one or more.")
    elif settings.learning_rate is None and "initial_learning_rate" not in schedule:
        raise UserError("Give learning-rate, or initial_learning_rate in lr-schedule-params.")
    if settings.lr_warmup_params and "warmup_epochs" not in settings.lr_warmup_params:
        raise UserError("lr-warmup-params needs warmup_epochs.")
    if settings.loss_scaling and settings.auto_loss_scaling:
        raise UserError("Give loss-scaling or auto-loss-scaling, not both.")


def _check_model(settings: Settings) -> None:
    norm = settings.norm_layer
    if "name" not in norm:
        raise UserError(f"norm-layer needs a name: one of {', '.join(NORM_KEYS)}.")
    _check_keys("norm-layer", norm, norm["name"], NORM_KEYS[norm["name"]])
    if norm["name"] == "group_norm" and len(norm) != 2:
        raise UserError("norm-layer: group_norm needs one of num_groups and channels_per_group.")
    if settings.model_name != "spiking_resnet" and settings.spiking_params:
        raise UserError("spiking-params needs model-name spiking_resnet.")
    if settings.model_name == "spiking_resnet" and norm["name"] == "group_norm":
        raise UserError("spiking_resnet is built on batch norm: leave norm-layer group_norm out.")
    if (settings.spiking_params or {}).get("widths") == ():
        raise UserError("spiking-params: widths needs an entry for each stage, but is empty.")
    if settings.freeze_backbone and not settings.init_from:
        raise UserError("freeze-backbone would keep random weights: give init-from too.")

    images_per_step = settings.micro_batch_size * settings.num_replicas
    settings.check_pipeline(
        settings.gradient_accumulation_count, images_per_step, settings.training
    )
    group = settings.dbn_replica_group_size
    if settings.num_replicas % group:
        raise UserError(
            f"dbn-replica-group-size {group} must divide num-replicas, {settings.num_replicas}."
        )
    if group > 1 and settings.ipus_per_replica > 1:
        raise UserError(
            "dbn-replica-group-size above 1 needs one IPU per replica: set every entry of "
            "device-mapping to 0."
        )
    proportions, per_stage = len(settings.available_memory_proportion), 2 * settings.num_stages
    if proportions not in (0, 1, per_stage):
        raise UserError(
            f"available-memory-proportion has {proportions} values. Give one, or {per_stage}: a "
            "convolution and a matmul value for each stage."
        )
    if settings.pipeline_validation_model and settings.num_stages == 1:
        raise UserError("pipeline-validation-model needs pipeline-splits or pipeline-stages.")


def _check_run(settings: Settings) -> None:
    if settings.weight_updates_per_epoch == 0:
        raise UserError("weight-updates-per-epoch cannot be 0: give a positive number, or -1.")
    if not settings.training and not settings.validation:
        raise UserError("training and validation are both false, which leaves nothing to do.")
    if settings.checkpoint_input_dir and settings.training:
        raise UserError(
            "checkpoint-input-dir validates the checkpoints in it: add --training false. To start "
            "from a checkpoint, use --init-from."
        )
    if (settings.sweep or settings.mlperf_logging) and not settings.validation:
        raise UserError(
            "sweep and mlperf-logging report on validation accuracy: turn validation on."
        )
    if settings.ckpt_all_instances and not settings.checkpoint_output_dir:
        raise UserError("ckpt-all-instances needs checkpoint-output-dir.")
