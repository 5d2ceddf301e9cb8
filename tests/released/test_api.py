"""A program that was written against a release still finds its names and arguments."""

import importlib
import inspect
from inspect import Parameter

import pytest

from released import each_entry

_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def spelled(default):
    """As api.json has it."""
    if default is Parameter.empty:
        return None
    return repr(default) if isinstance(default, str | int | float | tuple | None) else "..."


def broken_calls(recorded, function):
    """Why a call that fitted the recorded parameters may not fit the function."""
    now = inspect.signature(function).parameters
    places = [name for name, found in now.items() if found.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    for place, (name, kind, default) in enumerate(recorded):
        kind = getattr(Parameter, kind)
        if kind in _VARIADIC:
            if all(found.kind != kind for found in now.values()):
                yield f"{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif kind != Parameter.KEYWORD_ONLY and places[place : place + 1] != [name]:
            yield f"{name} has moved"
        elif now[name].kind == Parameter.POSITIONAL_ONLY != kind:
            yield f"{name} is no keyword"
        elif default is not None and spelled(now[name].default) != default:
            yield f"{name} has another default"
    for name in now.keys() - {name for name, _, _ in recorded}:
        if now[name].default is Parameter.empty and now[name].kind not in _VARIADIC:
            yield f"{name} is new and required"


@each_entry("api.json", "modules")
def test_names_and_signatures(release, name, entry):
    module = importlib.import_module(name)
    assert entry.keys() <= set(module.__all__)
    for public, recorded in entry.items():
        value = getattr(module, public)
        assert {*recorded.get("bases", ())} <= {b.__name__ for b in getattr(value, "__mro__", ())}
        members = recorded.get("members", {}).items()
        signatures = [(getattr(value, member), parameters) for member, parameters in members]
        for function, parameters in [(value, recorded.get("parameters")), *signatures]:
            assert parameters is None or not list(broken_calls(parameters, function)), function


@pytest.mark.parametrize(
    ("changed", "problems"),
    [
        (lambda x, size=None, new=1, **options: 0, []),
        (lambda x, **options: 0, ["size is gone"]),
        (lambda x, size=None: 0, ["options is gone"]),
        (lambda x, *, size=None, **options: 0, ["size has moved"]),
        (lambda x, /, size=None, **options: 0, ["x is no keyword"]),
        (lambda x, size=3, **options: 0, ["size has another default"]),
        (lambda x, size=None, *, new, **options: 0, ["new is new and required"]),
    ],
)
def test_a_planted_break_is_found(changed, problems):
    either = "POSITIONAL_OR_KEYWORD"
    recorded = [["x", either, None], ["size", either, "None"], ["options", "VAR_KEYWORD", None]]
    assert list(broken_calls(recorded, changed)) == problems
