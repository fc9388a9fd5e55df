"""Installs the double when pytest loads this module with `-p`. `DOUBLE_IPUS` counts its IPUs."""

import os

from tests.ipu_double import install, machine

install()
machine.attached_ipus = int(os.environ.get("DOUBLE_IPUS", machine.attached_ipus))
