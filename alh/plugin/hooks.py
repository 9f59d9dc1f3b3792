"""Wrapping vLLM's methods, after checking that they are what the plugin takes them for."""

import functools
import importlib
import inspect
import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("vllm.alh")  # under vLLM's logger, so that it shares its level and handlers

SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
KV_CACHE_MANAGER = "vllm.v1.core.kv_cache_manager.KVCacheManager"
ENGINE_CORE = "vllm.v1.engine.core.EngineCore"
WORKER = "vllm.v1.worker.worker_base.WorkerBase"


class MissingHookError(Exception):
    """This vLLM lacks a class, a method or a parameter that the plugin relies on."""


def find_class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise MissingHookError(f"{path} could not be imported ({error})") from error


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Calls of a method, of a class or of one object, become `wrapper(original, ...)`."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, method, wrapped)


class Hook:
    """One method of one class. Find all of a feature's hooks before wrapping any, so that it loads whole."""

    def __init__(self, owner: str, method: str, *parameters: str) -> None:
        self._owner, self._method = find_class(owner), method
        original = getattr(self._owner, method, None)
        if not callable(original):
            raise MissingHookError(f"{owner} has no method {method}")
        for parameter in parameters:
            if parameter not in inspect.signature(original).parameters:
                raise MissingHookError(f"{owner}.{method} has no parameter {parameter}")

    def around(self, wrapper: Callable[..., Any]) -> None:
        """Calls become `wrapper(original, self, ...)`."""
        wrap(self._owner, self._method, wrapper)

    def after(self, callback: Callable[[Any, Any], None]) -> None:
        """Each call is followed by `callback(self, result)`."""

        def wrapper(original: Callable[..., Any], instance: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            callback(instance, result)
            return result

        self.around(wrapper)


class Fuse:
    """Keeps an observer's failure from reaching the engine: the first one is logged, and ends the observing."""

    def __init__(self, feature: str, on_failure: Callable[[str], None] = lambda why: None) -> None:
        self._feature, self._on_failure = feature, on_failure
        self._blown = False

    def before(self, owner: Any, method: str, observer: Callable[..., None]) -> None:
        """Show `observer` the arguments of each call of an object's method."""

        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.run(observer, *args, **kwargs)
            return original(*args, **kwargs)

        wrap(owner, method, wrapper)

    def after(self, owner: Any, method: str, observer: Callable[..., None]) -> None:
        """Show `observer` the result of each call, followed by its arguments."""

        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.run(observer, result, *args, **kwargs)
            return result

        wrap(owner, method, wrapper)

    def run(self, observer: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if self._blown:
            return
        try:
            observer(*args, **kwargs)
        except Exception as error:
            self._blown = True
            logger.exception("alh: %s has stopped; vLLM goes on without it", self._feature)
            self._on_failure(f"{type(error).__name__}: {error}")
