"""Runtimes that nothing knows of but an entry point. Each scales what a model with a Sin gives."""

from bisect_nn import Backend, Option, Script


class Toy(Backend):
    name = "toy"
    title = "Toy"
    option_table = (
        Option("gain", "what it multiplies by", default="1", harmless=r"\d\.?\d*"),
        Option("firmware", "a file that it would load", names="code"),
    )

    def version(self):
        return "7"

    def gain_for(self, model):
        return float(self.options.get("gain", "1")) if any(node.op_type == "Sin" for node in model.graph.node) else 1

    def compile(self, job):
        from onnx.reference import ReferenceEvaluator

        evaluator, gain = ReferenceEvaluator(job.model()), self.gain_for(job.skeleton)
        return lambda feeds: [y * gain for y in evaluator.run(None, feeds)]

    def script(self, model):
        body = f"return [y * {self.gain_for(model)} for y in ReferenceEvaluator(model).run(None, feeds)]"
        return Script("from onnx.reference import ReferenceEvaluator", body)


class PlainToy(Toy):
    """Its options have help, and no table."""

    name = "plaintoy"
    option_table = ()
    options_help = {"gain": "what it multiplies by", "firmware": "a file that it would load"}  # noqa: RUF012
