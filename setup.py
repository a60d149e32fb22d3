"""Builds the kvcopy extension. The metadata is in setup.cfg."""

import contextlib

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import FileError


class BuildBesideSources(build_ext):
    """Also leaves the extension in the source tree.

    A command run in the clone imports the clone's kvcopy/, not the installed one, and would
    otherwise be on the fallback after a plain ``pip install .``.
    """

    def run(self) -> None:
        super().run()
        if not self.inplace:
            with contextlib.suppress(OSError, FileError):  # a read-only source tree
                self.copy_extensions_to_source()


setup(cffi_modules=["kvcopy/_build.py:builder"], cmdclass={"build_ext": BuildBesideSources})
