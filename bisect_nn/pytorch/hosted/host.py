"""Holds the user's module, or an excerpt of it, and answers the search's questions about it."""

import contextlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bisect_nn.backends.onnxscript.rewriter import REWRITER, leaving_out
from bisect_nn.backends.spec import Spec
from bisect_nn.core import store
from bisect_nn.core.errors import Stuck, UsageError
from bisect_nn.core.results import Failure, PyTorchLine
from bisect_nn.core.tolerance import error_of
from bisect_nn.pytorch.flow import FOR_EXCERPTS, Computed, Dataflow, Description, Entries, Excerpt, Exported, Raised
from bisect_nn.pytorch.hosted import captured, exporting
from bisect_nn.pytorch.hosted.arrays import read_tensors, tensors_of, to_array
from bisect_nn.pytorch.hosted.decompositions import table_for
from bisect_nn.pytorch.hosted.example import Example, users_errors
from bisect_nn.pytorch.hosted.lines import raised
from bisect_nn.pytorch.hosted.recorder import Decisions, Recorder, Rounder
from bisect_nn.pytorch.script import Ran, run_here
from bisect_nn.workers.memory import move_to_a_file

ROUNDING_DRAWS = 3


class Host:
    def __init__(self, example: Example, scratch: Path) -> None:
        self._example, self._scratch = example, scratch
        self._names = {id(module): name for name, module in example.module.named_modules()}
        self._in_eval = False
        self._capture: Callable[[], captured.Captured] | None = None
        self._weights: dict[int, tuple[torch.Tensor, Any]] = {}  # each is written once
        self._objects: list[Any] = []  # which recorded statements name
        self._excerpt: Host | None = None
        self._fixed_sizes: list[tuple[int, PyTorchLine]] = []

    def describe(self) -> Description:
        example, versions = self._example, [torch.__version__]
        with contextlib.suppress(PackageNotFoundError):
            versions += [f"onnxscript {version('onnxscript')}"] * example.options["dynamo"]
        arguments = tuple(example.arguments())
        if len(names := [argument.name for argument in arguments]) > len(set(names)):
            raise UsageError(f"Two inputs share a name, among {names}. Give other input_names in the options.")
        return Description(
            type(example.module).__name__,
            ", ".join(versions),
            arguments,
            self._write(zip(names, example.tensors, strict=True)),
            {key: example.options[key] for key in FOR_EXCERPTS if key in example.options},
            tuple(example.options.get("output_names") or ()),
            tuple(name for name, module in example.module.named_modules() if module.training),
            example.options.get("dynamic_shapes") is not None,
        )

    def move_weights_to_a_file(self) -> None:
        """For the module's own process alone. The runtime has a copy of them, and the two run in turns."""
        weights = (each for each in self._example.plain_weights if each.is_cpu and not each.is_pinned())
        self._moved = {each.untyped_storage() for each in weights}  # held, so that nothing else gets their pages
        move_to_a_file([(storage.data_ptr(), storage.nbytes()) for storage in self._moved], self._scratch)

    def use_eval(self, in_eval: bool) -> None:
        """For this search alone: the user's module keeps its modes."""
        self._in_eval = in_eval
        self._forget_the_export()

    def use_options(self, changes: Mapping[str, Any]) -> None:
        """For each later export."""
        self._example = replace(self._example, options={**self._example.options, **changes})
        self._forget_the_export()

    def _forget_the_export(self) -> None:
        self._capture = None
        for name in "_program", "_lowered", "_captured":
            vars(self).pop(name, None)

    def run(
        self, feeds: Entries, must_work: bool = False, in_float64: bool = False, again: bool = False
    ) -> Entries | Raised:
        """With `must_work`, an error is the user's, and ends the search. With `again`, it is the second call."""
        try:
            with users_errors("The module raises an error on these inputs") if must_work else contextlib.nullcontext():
                inputs = self._inputs(feeds)
                if in_float64:  # only ever asked of an excerpt, which is not used again
                    self._example.module.double()
                    inputs = [each.double() if each.is_floating_point() else each for each in inputs]
                with self._running(feeds if again else None):
                    return self._write((str(k), each) for k, each in enumerate(tensors_of(self._call(inputs))))
        except UsageError:
            raise
        except Exception as error:
            return raised(error, "run", self._names)

    def record(self, feeds: Entries, again: bool = False) -> tuple[Dataflow, Entries]:
        values, path = {}, self._new_file()

        def keep(name: str, tensor: torch.Tensor) -> None:
            if not isinstance(tensor, torch.nn.Parameter) or not name.startswith("w"):
                values.update(store.write({name: to_array(tensor)}, path))
                return
            if id(tensor) not in self._weights:
                self._weights[id(tensor)] = tensor, store.write({name: to_array(tensor)}, path)[name]
            values[name] = self._weights[id(tensor)][1]

        try:
            return self._record(Recorder(self._example.module, keep, self._objects), feeds, again), values
        except (UsageError, OSError):
            raise
        except Exception as error:
            traceback.print_exc()
            raise Stuck(
                f"the module's operators cannot be recorded ({raised(error, '', {}).failure.message})"
            ) from None

    def decisions(self, feeds: Entries) -> list[tuple[PyTorchLine, bool]]:
        with contextlib.suppress(Exception), self._running():  # it may refuse these values, behind a test of them
            decisions, (args, kwargs) = Decisions(), self._example.holding(self._inputs(feeds))
            with decisions:
                self._example.module(*args, **kwargs)
        return list(dict.fromkeys(decisions.taken))

    def fixed_sizes(self) -> list[tuple[int, PyTorchLine]]:
        """Each size that the last capture had left open and then fixed, with the line that made it do so."""
        return self._fixed_sizes

    def decomposes(self, name: str) -> bool:
        return bool(table_for([name]))

    def rounding(self, feeds: Entries, recorded: Entries) -> dict[str, float]:
        """How far each tensor of a recording moves, over its largest value, when every operator rounds differently."""
        values, moves = store.read(recorded), dict[str, float]()

        def keep(name: str, tensor: torch.Tensor) -> None:
            if name in values and name.startswith("t"):
                moves[name] = max(moves.get(name, 0.0), error_of(values[name], to_array(tensor)))

        for seed in range(ROUNDING_DRAWS):
            with contextlib.suppress(Exception):  # it may take a branch that fails
                self._record(Rounder(self._example.module, keep, seed), feeds)
        return moves

    def export(self, **changes: Any) -> Exported | Raised:
        """To ONNX, with these options changed."""
        file = Path(tempfile.mkdtemp(dir=self._scratch), "model.onnx")
        is_symbolic = self._example.options["dynamo"]
        try:
            with self._mode(), exporting.noting_fixed_sizes(self._names, is_symbolic) as self._fixed_sizes:
                capture, inputs = exporting.to_onnx(self._example, file, **changes)
        except ModuleNotFoundError as error:
            raise UsageError(f"The exporter needs {error.name}. Install it beside PyTorch.") from None
        except Exception as error:
            traceback.print_exc()
            return raised(error, "export", self._names)
        self._capture = self._capture or capture
        path = self._new_file()
        return Exported(file, tuple(k if isinstance(k, int) else store.write({"": k}, path) for k in inputs))

    def optimiser_rules(self) -> list[str]:
        return REWRITER.passes()

    def optimise(self, file: Path, without: Sequence[str]) -> Path:
        """As the exporter does it, less these rules."""
        import onnx_ir

        program = torch.onnx.ONNXProgram(onnx_ir.load(file), None)
        with leaving_out(without):
            program.optimize()
        program.save(optimised := Path(tempfile.mkdtemp(dir=self._scratch), file.name))
        return optimised

    def export_program(self) -> Exported | Raised:
        """For a compiler that needs no ONNX."""
        try:
            self._capture = lambda: captured.of_exported_program(self._program)
            _ = self._program
        except Exception as error:
            traceback.print_exc()
            return raised(error, "export", self._names)
        return Exported(None)

    def captured_flow(self) -> Dataflow:
        try:
            return self._captured.flow
        except Exception as error:
            raise Stuck(f"what the exporter captured cannot be read ({error})") from None

    def run_captured(self, feeds: Entries, put: Entries, wanted: Sequence[str]) -> Computed:
        with self._running():
            return self._computed(self._captured.run(self._inputs(feeds), read_tensors(put), wanted), "run")

    def compiler_version(self, side: Spec) -> str:
        try:
            side.part("from_torch").load()
        except ImportError as error:
            raise UsageError(f"{side.title} must be installed beside PyTorch, and is not ({error}).") from None
        return side.backend.version()

    def lowered_flow(self, side: Spec) -> Dataflow:
        """The program as the compiler's importer walks it."""
        return captured.of_exported_program(self._lowered_for(side)).flow

    def run_compiled(self, side: Spec, feeds: Entries) -> Entries | Raised:
        stages = ["import"]
        try:
            outputs = side.part("from_torch").run(side.backend, self._program, _arrays(feeds), stages.append)
        except (UsageError, OSError):
            raise
        except Exception as error:
            traceback.print_exc()
            return Raised(raised(error, stages[-1], {}).failure)
        return store.write({str(k): output for k, output in enumerate(outputs)}, self._new_file())

    def run_lowered(self, side: Spec, feeds: Entries, put: Entries, wanted: Sequence[str]) -> Computed | Raised:
        stages, arrays = ["import"], dict(zip(put, _arrays(put), strict=True))
        try:
            run = side.part("from_torch").run_opened
            results = run(side.backend, self._lowered_for(side), _arrays(feeds), arrays, wanted, stages.append)
        except (UsageError, OSError):
            raise
        except Exception as error:
            return Raised(raised(error, stages[-1], {}).failure)
        return self._computed(results.items(), "import")

    def compiler_passes(self, side: Spec) -> list[str]:
        return side.part("from_torch").passes(side.backend, self._program)

    def take_excerpt(self, excerpt: Excerpt, values: Entries, options: Mapping[str, Any]) -> None:
        """It replaces the one before, and is reached with `on_excerpt`."""
        tensors, scope = read_tensors(values), {"torch": torch, "objects": self._objects}
        exec(excerpt.source, scope)
        module = scope["Repro"]().eval()
        for name in excerpt.weights:
            module.register_buffer(name, tensors[name])
        example = Example(module, tuple(tensors[name] for name in excerpt.inputs), {}, dict(options))
        self._excerpt = Host(example, self._scratch)

    def on_excerpt(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._excerpt, method)(*args, **kwargs)

    def run_script(self, path: Path) -> Ran:
        """A new process would spend seconds on importing PyTorch."""
        with exporting.reusing_translations("onnxscript" in sys.modules):
            return run_here(path)

    @cached_property
    def _program(self) -> torch.export.ExportedProgram:
        with self._mode(), exporting.noting_fixed_sizes(self._names) as self._fixed_sizes:
            return exporting.to_program(self._example)

    def _lowered_for(self, side: Spec) -> torch.export.ExportedProgram:
        if "_lowered" not in vars(self):
            self._lowered = side.part("from_torch").lowered(self._program)
        return self._lowered

    @cached_property
    def _captured(self) -> captured.Captured:
        if self._capture is None and isinstance(failed := self.export(), Raised):
            raise RuntimeError(failed.failure.message)
        assert self._capture is not None
        return self._capture()

    @contextlib.contextmanager
    def _mode(self) -> Iterator[None]:
        with self._example.left_as_it_is():
            if self._in_eval:
                self._example.module.eval()
            yield

    @contextlib.contextmanager
    def _running(self, after: Entries | None = None) -> Iterator[None]:
        """`after` are the inputs of a call that comes first, and leaves in the module whatever it does."""
        with self._mode(), torch.no_grad():
            if after is not None:
                with torch.random.fork_rng(devices=[]):
                    self._call(self._inputs(after))
            yield

    def _inputs(self, feeds: Entries) -> list[torch.Tensor]:
        pairs = zip(read_tensors(feeds).values(), self._example.tensors, strict=True)
        return [(torch.view_as_complex(new) if old.is_complex() else new).to(old.device) for new, old in pairs]

    def _call(self, inputs: Sequence[torch.Tensor]) -> Any:
        args, kwargs = self._example.holding(inputs)
        return self._example.module(*args, **kwargs)

    def _record(self, recorder: Recorder, feeds: Entries, again: bool = False) -> Dataflow:
        inputs = self._inputs(feeds)
        args, kwargs = self._example.holding(inputs)
        with self._running(feeds if again else None):
            return recorder.record(inputs, lambda: self._example.module(*args, **kwargs))

    def _computed(self, results: Iterable[tuple[str, Any]], stage: str) -> Computed:
        values, failures, path = Entries(), dict[str, Failure](), self._new_file()
        for name, result in results:
            if isinstance(result, Exception):
                failures[name] = raised(result, stage, {}).failure
            else:
                values |= store.write({name: result if isinstance(result, np.ndarray) else to_array(result)}, path)
        return Computed(values, failures)

    def _write(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Entries:
        return store.write({name: to_array(tensor) for name, tensor in tensors}, self._new_file())

    def _new_file(self) -> str:
        handle, path = tempfile.mkstemp(dir=self._scratch)
        os.close(handle)
        return path


def _arrays(entries: Entries) -> list[np.ndarray]:
    return [store.fetch_tensor(held) for held in store.read(entries).values()]
