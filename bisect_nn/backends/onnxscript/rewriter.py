"""ONNX Script's optimiser, which PyTorch's exporter runs too."""

from collections.abc import Sequence
from typing import Any

from bisect_nn.backends.protocol import source_of
from bisect_nn.backends.rewriter import Rewriter
from bisect_nn.core.interface import command
from bisect_nn.environments.distribution import Distribution


class OnnxScript(Rewriter):
    name, imports = "onnxscript", "onnxscript.optimizer"
    distribution = Distribution("onnxscript", repository="https://github.com/microsoft/onnxscript")

    def passes(self) -> list[str]:
        from onnxscript import rewriter

        rules = dict.fromkeys(map(rule_name, rewriter._DEFAULT_REWRITE_RULES))
        return [*rules, "CommonSubexpressionEliminationPass", "DeduplicateInitializersPass", "FoldConstantsPass"]

    def rewrite(self, model: Any, skipped: Sequence[str]) -> Any:
        import contextlib

        import onnxscript.optimizer

        with leaving_out(skipped) if skipped else contextlib.nullcontext():
            return onnxscript.optimizer.optimize(model)

    def statement(self, skipped: Sequence[str]) -> str:
        call = "model = onnxscript.optimizer.optimize(model)"
        return f"with leaving_out({list(skipped)}): {call}" if skipped else call

    def advice(self, skipped: Sequence[str]) -> str:
        return f"take the model that {command('fix')} optimises without {' and '.join(skipped)}"  # no argument does it

    def helpers(self, skipped: Sequence[str]) -> str:
        return source_of(rule_name) + source_of(leaving_out) if skipped else ""


def rule_name(rule: Any) -> Any:
    """A rule without a name is known by its module and the ops that it matches, as no_op.Add."""
    module = rule._replacement_pattern._function.__module__.rpartition(".")[2].lstrip("_")
    return rule.name or ".".join([module, *(str(node.op) for node in rule._target_pattern)])


def leaving_out(names: Any) -> Any:
    """A context in which the optimiser lacks these rules and passes. It has no argument for that."""
    import contextlib
    from unittest import mock

    from onnxscript import ir, rewriter

    call, stack = ir.passes.PassBase.__call__, contextlib.ExitStack()

    def call_unless_named(step: Any, model: Any) -> Any:
        if type(step).__name__ in names or (isinstance(step, rewriter.RewritePass) and not kept):
            return ir.passes.PassResult(getattr(model, "model", model), False)
        return call(step, model)

    rules = rewriter._DEFAULT_REWRITE_RULES
    kept = [rule for rule in rules if rule_name(rule) not in names]
    stack.enter_context(mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", kept or rules))  # it refuses none
    stack.enter_context(mock.patch.object(ir.passes.PassBase, "__call__", call_unless_named))
    return stack


REWRITER = OnnxScript()
