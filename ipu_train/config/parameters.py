"""The options that are mappings, and which of their keys each choice takes."""

from __future__ import annotations

from ipu_train.config.values import (
    Choice,
    ListOf,
    Parser,
    boolean,
    integer,
    mapping,
    number,
    positive,
    text,
)

OPTIMIZER_KEYS = {
    "sgd": ("momentum", "nesterov"),
    "adamw": ("beta_1", "beta_2", "epsilon"),
    "rmsprop": ("momentum", "epsilon", "rho", "base_decay_exponent"),
    "lars": ("momentum", "nesterov", "weight_decay", "eeta", "epsilon"),
    "addsign": ("mu", "alpha", "clip"),
    "powersign": ("mu", "alpha", "clip"),
}
SCHEDULE_KEYS = {
    "const": ("initial_learning_rate",),
    "cosine": ("initial_learning_rate", "epochs_to_total_decay"),
    "polynomial": (
        "initial_learning_rate",
        "epochs_to_total_decay",
        "end_learning_rate_ratio",
        "power",
    ),
    "stepped": ("boundaries", "values"),
    "lookup": ("rates", "lerp"),
}
NORM_KEYS = {
    "custom_batch_norm": ("name", "momentum"),
    "batch_norm": ("name", "momentum"),
    "group_norm": ("name", "num_groups", "channels_per_group"),
}

optimizer_params = mapping(
    momentum=number(below=1),
    nesterov=boolean,
    beta_1=number(below=1),
    beta_2=number(below=1),
    rho=number(below=1),
    base_decay_exponent=number(-126, 0),
    epsilon=number(),
    weight_decay=number(),
    eeta=number(),
    mu=number(most=1),
    alpha=positive,
    clip=positive,
)
schedule_params = mapping(
    initial_learning_rate=number(),
    epochs_to_total_decay=number(),
    end_learning_rate_ratio=number(),
    power=number(),
    boundaries=ListOf(number()),
    values=ListOf(number()),
    rates=ListOf(number()),
    lerp=boolean,
)
spiking_params = mapping(
    widths=ListOf(integer(1, 4096)),
    blocks=integer(1, 64),
    time_steps=integer(1, 256),
    threshold=positive,
    decay=number(most=1),
)
_NOISE: dict[str, Parser] = {
    "scale": number(),
    "uniform": boolean,
    "forwards": boolean,
    "backwards": boolean,
    "after": ListOf(text),
}
noise_injector = mapping(**_NOISE, absolute=boolean)
noise_multiplier = mapping(**_NOISE)
l1l2_avg = mapping(l1=number(), l2=number())
warmup_params = mapping(warmup_mode=Choice("shift", "mask"), warmup_epochs=number())
norm_layer = mapping(
    name=Choice(*NORM_KEYS),
    momentum=number(most=1),
    num_groups=integer(),
    channels_per_group=integer(),
)
