"""Makes a Python process that a trial starts run the snapshot's code, as the trial itself does.

A runner puts this folder on `PYTHONPATH`, so Python imports this file as it starts. The file has to
parse in any version of Python, and to work where dasktrain is not installed.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType  # noqa: F401


def _module(name):  # type: (str) -> ModuleType
    import importlib

    # Import dasktrain's folder under another name, so that its `__init__.py` does not run.
    package = sys.modules.setdefault("_dasktrain", type(sys)("_dasktrain"))
    package.__path__ = [os.path.abspath(os.path.join(_HERE, "../../.."))]
    return importlib.import_module("_dasktrain." + name)


def _install_patches():  # type: () -> None
    _module("heartbeat").register()
    _module("isolation.patches.guard").install_as_the_parent_does()
    _module("isolation.patches.loopback").install()
    _module("isolation.patches.own_folder").install_as_the_parent_does()
    if "DASKTRAIN_HOOKS" in os.environ:  # the module with further hooks for this kind of trial
        _module(os.environ["DASKTRAIN_HOOKS"]).install()


def _import_shadowed_sitecustomize():  # type: () -> None
    """Import the `sitecustomize` that Python would have found without this one."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _HERE = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if "DASKTRAIN_TEMPLATE" in os.environ:
        try:
            _import_shadowed_sitecustomize()
            _module("scripts.hooks.template").serve()
            _install_patches()
        except BaseException:  # Python would go on, and run the script without its arguments
            sys.__excepthook__(*sys.exc_info())
            os._exit(1)
    else:
        if sys.version_info >= (3, 8):  # noqa: UP036
            _install_patches()
        _import_shadowed_sitecustomize()
