"""Gives a script's process the vendor's import names, and keeps this project's names out of the script's way."""

from __future__ import annotations

import importlib.abc
import importlib.util
import logging
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from common.portable.api import names, patches
from common.portable.api.checks import ArgumentError, MissingAttributeError, MissingModuleError
from common.portable.api.config import logger

_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def register() -> None:
    """For the rest of the process, `import mx_rec` and its like lead to the portable runtime."""
    _set_up_logger()
    patches.install_for_scripts()
    if not patches.IS_TF1:
        patches.serve_v1_to_scripts()
    modules = dict(names.MODULES)
    if importlib.util.find_spec("mpi4py") is None:
        modules["mpi4py.MPI"] = {"COMM_WORLD": _LoneRank()}
    for path, members in modules.items():
        vars(_module(path)).update(members)
    sys.meta_path.insert(0, _MissingVendorModules())


def _set_up_logger() -> None:
    level = os.environ.get("MXREC_LOG_LEVEL", "INFO")
    if level not in _LOG_LEVELS:
        raise ArgumentError(f"MXREC_LOG_LEVEL must be one of {', '.join(_LOG_LEVELS)}, got {level!r}")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[mx_rec] %(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False


class _VendorModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise MissingAttributeError(f"the portable runtime does not implement {self.__name__}.{name}")


def _module(path: str) -> ModuleType:
    """Every module is a package, and hangs from its parent, so that chains of attributes work."""
    if not isinstance(sys.modules.get(path), _VendorModule):
        module = sys.modules[path] = _VendorModule(path)
        module.__spec__, module.__path__ = ModuleSpec(path, None, is_package=True), []
        parent, _, child = path.rpartition(".")
        if parent:
            setattr(_module(parent), child, module)
    return sys.modules[path]


class _MissingVendorModules(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if isinstance(sys.modules.get(name.partition(".")[0]), _VendorModule):
            raise MissingModuleError(f"the portable runtime does not implement {name}")


class _LoneRank:
    """The part of mpi4py's COMM_WORLD that scripts use, so that one rank needs no MPI."""

    rank, size = 0, 1

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def Barrier(self) -> None:
        """There is nobody to wait for."""

    barrier = Barrier

    def __getattr__(self, name: str) -> Any:
        raise MissingAttributeError(f'COMM_WORLD.{name} needs mpi4py; run `pip install ".[mpi]"` in the mxzoo checkout')


def make_way(*packages: str) -> None:
    """Let a script have packages of its own under these names. The runtime keeps the modules that it has loaded."""
    sys.meta_path.insert(0, _OursUnlessTheirs(packages))


class _OursUnlessTheirs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Decides at the first import, since scripts extend `sys.path` as they go."""

    def __init__(self, packages: tuple[str, ...]) -> None:
        # Numba looks a kernel's module up by name when it loads the kernel from its cache.
        hidden = [n for n in sys.modules if n.partition(".")[0] in packages and not n.startswith("common.portable")]
        self._hidden = {name: sys.modules.pop(name) for name in hidden}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if "." in name or name not in self._hidden:
            return None
        ours = self._hidden[name].__path__[0]
        elsewhere = [folder for folder in sys.path if _real(folder, name) != _real(ours)]
        theirs = PathFinder.find_spec(name, elsewhere)
        return theirs or ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update({n: hidden for n, hidden in self._hidden.items() if n.partition(".")[0] == module.__name__})


def _real(*parts: str) -> str:
    return os.path.realpath(os.path.join(*parts))
