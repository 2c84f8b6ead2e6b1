"""Replaces attributes for a while."""

from __future__ import annotations

import builtins
import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from types import FunctionType, ModuleType
from typing import Any

from .findings import places

_earlier_threads: set[threading.Thread] = set()  # those that were running when torch was imported


class Patches(ExitStack):
    """Closing it puts everything back."""

    def set(self, owner: object, name: str, value: object) -> None:
        """A name that this torch lacks stays absent."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        elif hasattr(owner, name):
            self.callback(delattr, owner, name)
        else:
            return
        setattr(owner, name, _named(value, owner, name) if isinstance(owner, ModuleType) else value)

    def set_all(self, owner: object, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            self.set(owner, name, value)

    def set_variable(self, name: str, value: str) -> None:
        """Of the environment, unless the user has set it."""
        if name not in os.environ:
            os.environ[name] = value
            self.callback(os.environ.pop, name, None)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is given the original, and then the arguments."""
        if (original := getattr(owner, name, None)) is not None:
            self.set(owner, name, _wrapped(original, wrapper))

    def wrap_all(self, owners: Sequence[object], name: str, wrapper: Callable[..., Any]) -> None:
        """For one function that several modules offer."""
        self.wrap(owners[0], name, wrapper)
        for owner in (owner for owner in owners[1:] if hasattr(owner, name)):
            self.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, getattr(owners[0], name))

    def wrap_everywhere(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Also in each module that has already imported it by that name."""
        real, modules = getattr(owner, name), list(sys.modules.values())
        holders = (m for m in modules if type(m) is ModuleType and vars(m).get(name) is real)
        self.wrap_all(
            [owner, *(module for module in holders if module is not owner)], name, wrapper
        )

    def wrap_static(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        self.set(owner, name, staticmethod(_wrapped(getattr(owner, name), wrapper)))

    def in_every_thread(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        """This one, and each that is started from now on. torch's modes are for one thread."""

        def start(original: Callable[..., None], thread: threading.Thread) -> None:
            run = thread.run

            def run_inside() -> None:
                with context():
                    run()

            thread.run = run_inside  # type: ignore[method-assign]
            places.note_origin(thread)
            original(thread)

        self.wrap(threading.Thread, "start", start)
        if _earlier_threads:
            self._in_earlier_threads(context)
        if threading.current_thread() is threading.main_thread() or not _earlier_threads:
            self.enter_context(context())
        else:  # this thread may be gone by the time that we are closed
            _enter_for_good(context())

    def _in_earlier_threads(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        """Nothing can enter a mode for another thread. Each does so when it imports torch."""
        waiting = set(_earlier_threads)

        def importing(original: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
            module = original(name, *args, **kwargs)
            if threading.current_thread() in waiting:
                waiting.discard(threading.current_thread())
                _enter_for_good(context())
            return module

        self.wrap(builtins, "__import__", importing)


def _enter_for_good(context: AbstractContextManager[Any]) -> None:
    """Kept by its thread, as one that is made from a generator ends when it is collected."""
    vars(threading.current_thread()).setdefault("ckptconv_contexts", []).append(context)
    context.__enter__()


def include_running_threads() -> None:
    """For patches that will last until the process ends."""
    _earlier_threads.update(set(threading.enumerate()) - {threading.current_thread()})


def _wrapped(original: Callable[..., Any], func: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return func(original, *args, **kwargs)

    return wrapped


def _named(value: Any, module: ModuleType, name: str) -> Any:
    """A function is pickled as its name, so it must have the one under which it is found."""
    if type(value) is FunctionType:
        named = FunctionType(
            value.__code__, value.__globals__, name, value.__defaults__, value.__closure__
        )
        functools.update_wrapper(named, getattr(value, "__wrapped__", value))
        named.__kwdefaults__ = value.__kwdefaults__
    elif callable(value) and not isinstance(value, type):
        named = _wrapped(value, lambda func, *args, **kwargs: func(*args, **kwargs))  # type: ignore[assignment]
    else:
        return value
    named.__module__, named.__name__, named.__qualname__ = module.__name__, name, name
    return named


def answer(value: object = None) -> Callable[..., Any]:
    """A function that takes anything."""
    return lambda *_, **__: value


def class_made_by(make: Callable[..., Any], real: type) -> type:
    """A stand-in for one of torch's classes. Each real one is its instance, and subclasses work."""

    class Maker(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            func = make if cls is stand_in else super().__call__
            return func(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), real if cls is stand_in else cls)

    stand_in: type = Maker(real.__name__, (real,), {"__module__": "torch"})
    return stand_in
