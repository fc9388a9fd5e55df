"""The training step of a prepared model on JAX.

Keras gives an optimizer the trainable variables only, and drops what it writes to any other. The
update also needs the model's non-trainable ones, which hold the moments and the statistics.
"""

from __future__ import annotations

from typing import Any, Callable, Dict, List, NoReturn, Sequence, Tuple

from ipu_train.compat import Array, Variable, keras, override
from ipu_train.compat.overriding import Args, Kwargs
from ipu_train.normalization.recording import Recorder, taking_care_of

#: The trainable, non-trainable, optimizer's and metrics' variables, as Keras's steps pass them.
StepState = Tuple[List[Array], List[Array], List[Array], List[Array]]
Logs = Dict[str, Array]
Step = Callable[[StepState, object], Tuple[Logs, StepState]]


def run_on(
    action: Callable[[], object], *groups: tuple[Sequence[Variable], Sequence[Array]]
) -> tuple[list[Array], ...]:
    """Returns the values of each group of variables after `action`, given those before."""
    for variables, values in groups:
        if len(variables) != len(values):
            raise ValueError(
                f"Got {len(values)} values for {len(variables)} variables. Read the lists of "
                "variables after ipu_train.prepare and optimizer.build, which add to them."
            )
    with keras.StatelessScope([pair for group in groups for pair in zip(*group)]) as scope:
        action()
    return tuple([scope.get_current_value(x) for x in variables] for variables, _ in groups)


def step_with_update(
    model: keras.Model, step: Step, state: StepState, data: object
) -> tuple[Logs, StepState]:
    """Runs a step that was written for a stock optimizer, and applies its gradients afterwards."""
    optimizer, postponed = model.optimizer, []

    def postpone(
        _: object, stateless_apply: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> object:
        if len(args) + len(kwargs) > 3:  # The step passes the non-trainable variables itself.
            return stateless_apply(*args, **kwargs)
        postponed.append(
            lambda values: stateless_apply(*args, **kwargs, non_trainable_variables=values)
        )
        return _NotYetUpdated(), _NotYetUpdated()

    undo = override(optimizer, "stateless_apply", postpone)
    try:
        logs, state = step(state, data)
    finally:
        undo()
    if not postponed:
        return logs, state
    if len(postponed) > 1 or not all(isinstance(x, _NotYetUpdated) for x in state[::2]):
        _NotYetUpdated().refuse()
    trainable, optimizer_values, non_trainable = postponed[0](state[1])
    return logs, (trainable, non_trainable, optimizer_values, state[3])


def step_with_plain_optimizer(
    model: keras.Model, recorders: Sequence[Recorder], step: Step, state: StepState, data: object
) -> tuple[Logs, StepState]:
    """Runs the step, and then moves the statistics by its calls."""
    with taking_care_of(recorders):
        logs, state = step(state, data)

    def move_statistics() -> None:
        for recorder in recorders:
            recorder.on_weight_update()

    (non_trainable,) = run_on(move_statistics, (model.non_trainable_variables, state[1]))
    return logs, (state[0], non_trainable, *state[2:])


class _NotYetUpdated:
    """Stands for a list of variables that a step may return, but not look into."""

    def refuse(self, *_: object) -> NoReturn:
        raise ValueError(
            "This train_step computes with what optimizer.stateless_apply returns. For that, pass "
            "it the non-trainable variables as a fourth argument, and take them back as a third "
            "result."
        )

    __iter__ = __getitem__ = __len__ = refuse
