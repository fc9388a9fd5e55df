"""Installs the double when pytest loads this module with `-p`."""

from tests.ipu_double import install

install()
