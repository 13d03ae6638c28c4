"""Inductor's caches, and the switches of PyTorch's own compiler bisector."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch._inductor import codecache, compiler_bisector, config

_SETTINGS = {
    f"option {each.config_field}={each.config_value}": {each.config_field: each.config_value}
    for each in compiler_bisector.BACKENDS["inductor"]
    if isinstance(each, compiler_bisector.ConfigChange) and each.config_field != "fallback_random"
}


@contextmanager
def without_caches(headers: str, draws_as_eager: bool) -> Iterator[None]:
    """A cached graph would skip the passes under test. Kernels are cached by their source, in a folder of the run's."""
    with ExitStack() as stack:
        stack.enter_context(config.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.enter_context(torch._dynamo.config.patch(automatic_dynamic_local_pgo=False))
        if draws_as_eager:
            stack.enter_context(config.patch(fallback_random=True))
        locks = os.path.join(headers, "locks")
        stack.enter_context(patch.multiple(codecache, create=True, _HEADER_DIR=headers, _HEADER_LOCK_DIR=locks))
        yield


@contextmanager
def switched_off(names: Collection[str]) -> Iterator[dict[str, None]]:
    """Gives the names of all switches that the compiles inside come to. They are the same in any graph."""
    met = dict[str, None]()

    def is_off(_backend: str, subsystem: str, describe: Callable[[], str] | None = None) -> bool:
        if describe is None:
            return False
        if subsystem == "lowerings":
            name = "lowering " + re.sub(r"(_default)?(_\d+)?$", "", describe())
            met.update(dict.fromkeys(_SETTINGS))
        else:
            said = re.search(r"op='([\w.]+)'", own := describe())
            name = f"decomposition {said[1] if said else own}" if subsystem == "decomposition" else f"pass {own}"
        met[name] = None
        return name in names

    settings = {key: value for name in names for key, value in _SETTINGS.get(name, {}).items()}
    with patch.object(compiler_bisector.CompilerBisector, "disable_subsystem", is_off), config.patch(settings):
        yield met
