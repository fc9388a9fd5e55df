"""The variables that hold an `Accumulation`. Saved files go by the order in which they are made."""

from __future__ import annotations

from typing import Callable, Sequence

from ipu_train.compat import Array, GradientPairs, Variable, backend, ops, tree
from ipu_train.normalization.carriers import carrier_of
from ipu_train.normalization.pooling import MomentSource, Pool, Shifted, variables_of
from ipu_train.normalization.recording import Recorder
from ipu_train.optimizers.update import Accumulation

AddVariable = Callable[[str, Sequence[int], str, float], Variable]


class Accumulator:
    """Holds the sums of an update, reduced over replicas, so a file saved midway has them all."""

    def __init__(self, add: AddVariable) -> None:
        self.micro_batches = add("accumulated_micro_batches", (), backend.widest_integer, 0)
        self.recorded: dict[Recorder, Variable] = {}
        self._add = add
        self._sums: dict[str, Variable] = {}
        self._counts: dict[str, Variable] = {}
        self._excess_weight: Variable = None
        #: The weights that have had a gradient in this update, by their keys.
        self.reached: dict[str, Variable] = {}

    def build(self, variables: Sequence[Variable], recorders: Sequence[Recorder]) -> None:
        for variable in variables:
            key = backend.key(variable)
            index = len(self._sums)
            if key in self._sums:
                continue
            dtype = "float64" if variable.dtype == "float64" else "float32"
            self._sums[key] = self._add(f"accumulated_{index}", variable.shape, dtype, 0)
            carrier = carrier_of(variable)
            if carrier and carrier.is_mean:
                self._counts[key] = self._add(f"accumulated_count_{index}", (), dtype, 0)
        if self._excess_weight is None:
            dtype = backend.widest_float
            self._excess_weight = self._add("accumulated_excess_weight", (), dtype, 0)
        for recorder in recorders:
            self._pool_of(recorder)

    def fill_gaps(self, pairs: GradientPairs) -> GradientPairs:
        """Gives zeros to a weight that only earlier micro-batches of this update reached."""
        filled = {backend.key(variable): (g, variable) for g, variable in pairs}
        self.reached.update({key: v for key, (g, v) in filled.items() if g is not None})
        for key, variable in self.reached.items():
            if variable.trainable and filled.get(key, [None])[0] is None:
                filled[key] = (ops.zeros(variable.shape, variable.dtype), variable)
        return list(filled.values())

    def add(
        self, weights: Sequence[Variable], gradients: Sequence[Array | None], factor: float
    ) -> None:
        """Adds a multiple of these gradients to the sums, without counting a micro-batch."""
        for weight, gradient in zip(weights, gradients):
            if gradient is not None:
                total = self._sums[backend.key(weight)]
                backend.assign(total, backend.read(total) + factor * backend.widened(gradient))

    def variables_for(
        self, weights: Sequence[Variable], sources: Sequence[MomentSource]
    ) -> Accumulation:
        gradients = [self._sums[backend.key(weight)] for weight in weights]
        pools = [self._pool_of(source) for source in sources]
        return Accumulation(gradients, pools, self.micro_batches, self._excess_weight)

    def start_afresh_if(self, is_concluded: Array, used: Accumulation) -> None:
        """Ends an update, clearing the sums that it has not `used`, as of a layer since frozen."""
        if backend.is_known(is_concluded) and is_concluded:
            self.reached.clear()
        in_use = set(map(id, tree.flatten(used)))
        kept = (self._sums, self._counts, self.recorded)
        others = [x for each in kept for x in each.values() if id(x) not in in_use]

        def clear() -> None:
            for variable in others:
                variable.assign(ops.zeros(variable.shape, variable.dtype))

        if others:
            backend.run_if(is_concluded, clear, others)

    def _pool_of(self, source: MomentSource) -> Pool:
        if not isinstance(source, Recorder):
            mean, variance = map(backend.key, variables_of(source.layer))
            return Shifted(self._sums[mean], self._sums[variance], self._counts[mean])
        if source not in self.recorded:
            name = f"accumulated_moments_{len(self.recorded)}"
            rows = source.build()
            self.recorded[source] = self._add(name, rows.shape, rows.dtype, 0)
        return self.recorded[source]
