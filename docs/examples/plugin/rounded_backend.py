"""A whole backend: ONNX's evaluator, with its outputs rounded."""

from bisect_nn import Backend, Option, Script


class Rounded(Backend):
    name = "rounded"
    option_table = (Option("digits", "decimals to keep", choices=tuple("0123456789"), default="2"),)

    def __init__(self, options):
        super().__init__(options)
        self.digits = int(self.values["digits"])

    def version(self):
        import onnx

        return onnx.__version__

    def compile(self, job):
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(job.model())
        return lambda feeds: [y.round(self.digits) for y in evaluator.run(None, feeds)]

    def script(self, model):
        return Script(
            imports="from onnx.reference import ReferenceEvaluator",
            body=f"return [y.round({self.digits}) for y in ReferenceEvaluator(model).run(None, feeds)]",
        )
