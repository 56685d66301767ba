"""The checks that need the user's code, torch or a GPU, and so run in a runner."""

from __future__ import annotations

import inspect
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dasktrain.errors import InputError, SettingError
from dasktrain.isolation.patches.own_folder import without_sandbox
from dasktrain.project.code import ProjectCode, importing, resolve
from dasktrain.protocol.gpu_errors import ABOUT_A_GPU, line_with
from dasktrain.protocol.runner_messages import (
    CheckAlgorithm,
    CheckDesc,
    Checked,
    CheckEnsemble,
    RunnerSetup,
)
from dasktrain.runner import forking, tracebacks
from dasktrain.runner.kinds import kind_of
from dasktrain.runner.kinds.function import check_call
from dasktrain.spec.work import work_of

_METHODS = {"sampler": "propose", "pruner": "prune"}
_HANG_SECONDS = 120


class _ImportFailed(SettingError):
    def __init__(self, key: str, problem: str, error: Exception) -> None:
        super().__init__(key, problem)
        self.gpu_error = (
            None if isinstance(error, SyntaxError) else line_with(ABOUT_A_GPU, str(error))
        )


def references_of(desc: dict[str, Any]) -> list[str]:
    work = work_of(desc)
    return kind_of(work).references(work)


def import_code(desc: dict[str, Any]) -> None:
    with importing():
        for reference in references_of(desc):
            resolve(reference)


def probe(desc: dict[str, Any], setup: RunnerSetup) -> str | None:
    """Why this process cannot do the work of `desc`, or `None` if it can."""
    try:
        import_code(desc)
        work = work_of(desc)
        kind_of(work).check_node(work, setup.code, len(setup.devices))
    except ModuleNotFoundError as error:
        return f'it lacks the module "{error.name}"'
    except (Exception, SystemExit) as error:
        return tracebacks.describe(error)
    return None


def check(request: CheckDesc | CheckAlgorithm | CheckEnsemble, code: ProjectCode) -> Checked:
    try:
        if isinstance(request, CheckEnsemble):
            from dasktrain.training.checks import check_together

            check_together(request.parents)
            return Checked()
        if isinstance(request, CheckAlgorithm):
            factory = _load(request.key, request.reference, code)
            check_call(request.key, factory, "with these arguments", (), request.arguments)
            if inspect.isclass(factory) and not hasattr(factory, _METHODS[request.key]):
                raise SettingError(request.key, f"needs a method {_METHODS[request.key]}; add it")
            return Checked()
        work = work_of(request.desc)
        kind = kind_of(work)
        for reference in kind.references(work):
            _load(_key_of(reference, request.desc) or work.settings_key, reference, code)
        kind.check_node(work, code, 0)
        warnings = kind.check(work, evaluates=request.evaluates, objectives=request.objectives)
    except SettingError as error:
        return Checked((error.key, error.problem), gpu_error=getattr(error, "gpu_error", None))
    notes = [] if request.evaluates else kind.describe(work)
    return Checked(warnings=tuple(warnings), notes=tuple(notes))


def _key_of(reference: str, value: Any) -> str | None:
    """The dotted path in `value` to the import name `reference`, or to a component of that type."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if item == reference or (isinstance(item, dict) and item.get("type") == reference):
            return str(key)
        if isinstance(item, dict | list) and (below := _key_of(reference, item)):
            return f"{key}.{below}"
    return None


def _load(key: str, reference: str, code: ProjectCode) -> Any:
    module = reference.partition(":")[0]
    try:
        with importing():
            found = resolve(reference)
    except InputError as error:
        raise SettingError(key, str(error)) from None
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module}.".startswith(f"{missing}."):
            raise SettingError(key, f'no module "{missing}"; {_hint(missing, code)}') from None
        if isinstance(error, SystemExit):
            guard = (
                'put what the script does, such as parse_args, under `if __name__ == "__main__":`'
            )
            raise SettingError(key, f'"{module}" exits as it is imported; {guard}') from None
        problem = f'importing "{module}" failed; fix it:\n{tracebacks.describe(error)}'
        raise _ImportFailed(key, problem, error) from None
    file = Path(without_sandbox(getattr(sys.modules.get(module), "__file__", None) or "/"))
    own = code.project.joinpath(*module.split("."))
    in_project = file in (own.with_suffix(".py"), own / "__init__.py")
    if in_project and not (code.snapshot / file.relative_to(code.project)).exists():
        problem = f"{file} is left out of the run's snapshot; take it out of .gitignore"
        raise SettingError(key, problem)
    return found


def _hint(module: str, code: ProjectCode) -> str:
    import difflib

    known = [
        ".".join(path.relative_to(code.snapshot).with_suffix("").parts)
        for path in code.snapshot.rglob("*.py")
    ]
    if close := difflib.get_close_matches(module, known, n=1):
        return f'did you mean "{close[0]}"?'
    return (
        f"put {module.replace('.', '/')}.py in {code.project}, install it, "
        "or name its folder with the top-level key project"
    )


def set_mask(gpus: Sequence[str]) -> None:
    """Limit this process and its children to these GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if "HIP_VISIBLE_DEVICES" in os.environ:  # ROCm prefers it, and takes an empty one for no mask
        os.environ["HIP_VISIBLE_DEVICES"] = ",".join(gpus) or "-1"


def probe_gpus(gpu_ids: Sequence[str]) -> dict[str, str]:
    """The error of each GPU that fails. A torch without CUDA cannot tell, and finds none.

    Each GPU is tried by a child that exits. A context that stayed open would keep the trial's
    own processes off a GPU in exclusive-process mode, and one broken GPU would spoil it for all.
    """
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return {}
    children = {}
    for gpu in gpu_ids:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            forking.exit_after(_try_in_child, gpu, writing)
        os.close(writing)
        children[gpu] = (child, reading)
    errors = {gpu: _error_of(child, reading) for gpu, (child, reading) in children.items()}
    return {gpu: error for gpu, error in errors.items() if error}


def _try_in_child(gpu: str, answer: int) -> None:
    import torch

    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_HANG_SECONDS)
        set_mask([gpu])
        # torch calls a GPU available even if this build has no kernels for it.
        torch.ones(1, device="cuda:0").add_(1).item()
    except Exception as error:
        os.write(answer, (str(error) or repr(error)).encode(errors="replace"))


def _error_of(child: int, answer: int) -> str:
    with open(answer, "rb") as pipe:
        text = pipe.read().decode(errors="replace")
    ended_by = -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if ended_by == signal.SIGALRM:
        return f"it has not run a kernel within {_HANG_SECONDS} s"
    if ended_by in (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV):
        return f"a first kernel on it ends in {signal.Signals(ended_by).name}"
    return text
