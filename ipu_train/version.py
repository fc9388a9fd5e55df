"""The package's version. Importing it refuses a Python that neither stack supports.

pip enforces `requires-python` for the wheel; nothing does so in a checkout.
"""

import sys

__version__ = "0.3.0"

_MAJOR, _MINOR = sys.version_info[:2]

if (_MAJOR, _MINOR) != (3, 8) and (_MAJOR, _MINOR) < (3, 11):
    _MESSAGE = (
        f"ipu-train cannot run on Python {_MAJOR}.{_MINOR}. Use Python 3.11 or later, which "
        "Keras 3.16 needs, or Python 3.8 with the Poplar SDK."
    )
    raise ImportError(_MESSAGE)
