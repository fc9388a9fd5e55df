"""Finding the images that must stay on one side of a split: copies, and those of one subject.

`joining.py` has the steps. Subjects that nothing names for certain are found by `evidence.py`,
among the `candidates.py`: sets by `search.py`, and runs of an order by `orders.py`.
"""

from ipu_train.data.grouping.joining import grouped, with_known_groups

__all__ = ["grouped", "with_known_groups"]
