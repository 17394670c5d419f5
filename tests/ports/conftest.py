import atexit
import sys

import pytest
from mlx import nn

import ropegen
from ropegen.running import hooks
from ropegen.running.session import Session, session

WRAPPED = (*hooks.LOADERS, "load_config", "save_config")


@pytest.fixture
def enable(monkeypatch):
    """`ropegen.enable`, undone after the test."""
    import mlx_lm  # noqa: F401 (its functions must exist to be restored)

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in hooks.MODULE_METHODS:
        monkeypatch.setattr(nn.Module, name, getattr(nn.Module, name))
    yield ropegen.enable
    atexit.unregister(hooks._say_last_words)
    hooks._unsettled.clear()
    vars(session).update(vars(Session()))
    for module in filter(lambda m: type(m) is type(sys), list(sys.modules.values())):
        for name in WRAPPED:
            function = vars(module).get(name)
            while is_wrapper(function):
                function = vars(module)[name] = function.__wrapped__


def is_wrapper(function):
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("ropegen.running")
