"""Replaces attributes for a while."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any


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
        setattr(owner, name, value)

    def set_all(self, owner: object, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            self.set(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is given the original, and then the arguments."""
        if (original := getattr(owner, name, None)) is None:
            return

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, functools.wraps(original)(wrapped))

    def in_every_thread(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        """This one, and each that is started from now on. torch's modes are for one thread."""

        def start(original: Callable[..., None], thread: threading.Thread) -> None:
            run = thread.run

            def run_inside() -> None:
                with context():
                    run()

            thread.run = run_inside  # type: ignore[method-assign]
            original(thread)

        self.wrap(threading.Thread, "start", start)
        self.enter_context(context())


def answer(value: object = None) -> Callable[..., Any]:
    """A function that takes anything."""
    return lambda *_, **__: value


def class_made_by(make: Callable[..., Any], real: type) -> type:
    """A stand-in for one of torch's classes. Each real one is its instance, and subclasses work."""

    class Maker(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (make if cls is stand_in else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), real if cls is stand_in else cls)

    stand_in: type = Maker(real.__name__, (real,), {"__module__": "torch"})
    return stand_in
