"""The user's own object, named on the command line as `module:name` or `file.py:name`."""

import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rath._base.jsonvalue import loads
from rath.errors import ConfigError

if TYPE_CHECKING:
    from rath.flow import Middleware, Workflow
    from rath.llm import Provider

DESK = "rath.examples.hr_app:desk"
Hook = Callable[[Any], Any]
Model = Annotated[
    str | None,
    typer.Option(help="Such as openai/gpt-5.2. By default RATH_MODEL, or the embedded model."),
]
DefaultModel = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Such as openai/gpt-5.2, for workflows with no model of their own. "
        "By default RATH_MODEL, or for the HR desk the embedded model.",
    ),
]
Context = Annotated[
    Any, typer.Option(metavar="JSON", parser=loads, help="What make_deps is given.")
]
MakeDeps = Annotated[
    str | None,
    typer.Option(metavar="TARGET", help="Turns a context into deps. By default, the module's."),
]
MiddlewareList = Annotated[
    str | None,
    typer.Option(
        "--middleware",
        metavar="TARGET",
        help="A list of rath.Middleware. By default, the module's.",
    ),
]
Targets = Annotated[
    list[str], typer.Argument(metavar="TARGET...", help="module:name or file.py:name.")
]
TargetOrDesk = Annotated[
    str,
    typer.Argument(
        help="module:name or file.py:name. By default, the HR desk.", show_default=False
    ),
]

# Python 3.15 takes many seconds to fail on a module's name with thousands of dots.
_TARGET = re.compile(r"(.+\.py|\w[\w.-]{0,254}):(\w+(?:\.\w+)*)")


def is_target(argument: str) -> bool:
    """Whether an argument has the form of a target. A path with a drive letter does not."""
    return _TARGET.fullmatch(argument) is not None


def load_workflow(target: str) -> "Workflow":
    """The workflow that `target` names. It raises as `load_target` does."""
    from rath.flow import Workflow

    workflow: Workflow = load_target(target, Workflow)
    return workflow


def load_workflows(
    targets: Sequence[str], model: str | None
) -> tuple[list["Workflow"], "Provider | None"]:
    """The targets' workflows, and the provider for those that have none, given `--model`.

    Only the HR desk falls back on the embedded model. A user's workflow must not get a weak one
    because a setting was forgotten.
    """
    named = model is not None or os.environ.get("RATH_MODEL", "").strip()
    provider = choose_model(model) if named or set(targets) == {DESK} else None
    if model is not None:  # A target may read it while it is imported.
        os.environ["RATH_MODEL"] = model
    return [load_workflow(target) for target in targets], provider


def choose_model(model: str | None) -> "Provider":
    """The provider for `--model`: by default `RATH_MODEL`, or else the embedded model."""
    from rath.llm import Provider

    if model is None:
        model = os.environ.get("RATH_MODEL", "").strip() or None
    if model is None or model.startswith("local/"):
        from rath.llm.local import DEFAULT_MODEL

        if model in (None, DEFAULT_MODEL):
            return Provider(DEFAULT_MODEL, temperature=0)
    return Provider(model)


def load_hook(target: str, name: str) -> Hook | None:
    """The function called `name`, such as `make_deps`, in the target's module, if it has one."""
    source, _ = _split(target)
    hook: Hook | None = getattr(_run(source), name, None)
    if hook is not None and not callable(hook):
        raise ConfigError(f"{name} in {source} must be a function, not {type(hook).__name__}.")
    return hook


def shared_hook(targets: Iterable[str], name: str, named: str | None = None) -> Hook | None:
    """The one function for all targets: the target `named`, or else their modules' own."""
    if named is not None:
        hook: Hook = load_target(named, Callable)  # type: ignore[arg-type]
        return hook
    hooks = [own for target in targets if (own := load_hook(target, name))]
    if any(own != hooks[0] for own in hooks):
        option = name.replace("_", "-")
        raise ConfigError(f"The targets' modules have different {name} functions. Pass --{option}.")
    return hooks[0] if hooks else None


def shared_middleware(targets: Iterable[str], named: str | None = None) -> tuple["Middleware", ...]:
    """The one list for all targets: the target `named`, or else their modules' `middleware`."""
    from rath.engine.middleware import Middleware, checked_middleware

    if named is not None:
        return checked_middleware(load_target(named, list, tuple))

    def is_ours(value: object) -> bool:  # A web framework's list often has the same name.
        items = value if isinstance(value, list | tuple) else [value]
        return any(issubclass(i if isinstance(i, type) else type(i), Middleware) for i in items)

    found = (getattr(_run(_split(target)[0]), "middleware", None) for target in targets)
    lists = [checked_middleware(value) for value in found if is_ours(value)]
    if any(own != lists[0] for own in lists):
        raise ConfigError("The targets' modules have different middleware. Pass --middleware.")
    return lists[0] if lists else ()


def load_target(target: str, *kinds: type) -> Any:
    """The object that `target` names. The current folder and a file's own become importable.

    Raises:
        ConfigError: It is not there, is of none of these kinds, or its module fails to run.
    """
    source, name = _split(target)
    module = _run(source)
    try:
        value = attrgetter(name)(module)
    except AttributeError:
        problem = f"{source} has no {name!r}"
    except Exception as error:
        raise ConfigError(f"Reading {target} failed: {type(error).__name__}: {error}") from error
    else:
        # `isinstance` would trigger a lazy proxy.
        if issubclass(type(value), kinds):
            return value
        kind = f"of type {type(value).__name__}"
        problem = f"{target} is {'a class, not an instance' if type(value) is type else kind}"
    wanted = " or a ".join(kind.__name__ for kind in kinds)
    names = [key for key, member in vars(module).items() if issubclass(type(member), kinds)]
    hint = f"It has: {', '.join(names[:10])}." if names else "Assign one at its top level."
    raise ConfigError(f"{problem}. Name a {wanted} in {source}. {hint}")


def _split(target: str) -> tuple[str, str]:
    if not (match := _TARGET.fullmatch(target)):
        raise ConfigError(f"Write {target!r} as module:name or file.py:name, such as app:desk.")
    return match[1], match[2]


def _run(source: str) -> ModuleType:
    path = None
    if source.endswith(".py"):
        # Unlike Path's methods, these two never raise on an invalid name.
        if not os.path.isfile(file := os.path.expanduser(source)):
            raise ConfigError(f"There is no file {source}.")
        path = Path(file).resolve()
    _make_importable(Path.cwd())
    try:
        return _run_file(path) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ConfigError(f"There is no module {source!r} here or installed.") from None
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.name == "<module>"]
        where = f" at {Path(own[0].filename).name}, line {own[0].lineno}" if own else ""
        raise ConfigError(
            f"Importing {source} failed{where}: {type(error).__name__}: {error}"
        ) from error


def _make_importable(folder: Path) -> None:
    sys.path[:] = dict.fromkeys([str(folder), *sys.path])


def _run_file(path: Path) -> ModuleType:
    # Use the name that `import` would give the file, so that a sibling that imports it does not run
    # it again.
    _make_importable(path.parent)
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    if len(parts) > 1 and all(part.isidentifier() for part in parts):
        _make_importable(root)
        package = importlib.util.find_spec(parts[0])
        if package and Path(package.origin or "").resolve().parent == root / parts[0]:
            return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = path.stem.replace(".", "_")
    while found := sys.modules.get(name):
        if getattr(found, "__file__", None) == str(path):
            return found
        name += "_target"  # A file called `email.py` must not replace that module.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
