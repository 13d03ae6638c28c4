"""A whole backend: ONNX's evaluator, with its outputs rounded."""

from bisect_nn import Backend, Script


class Rounded(Backend):
    name = "rounded"
    options_help = {"digits": "decimals to keep (default: 2)"}  # noqa: RUF012

    def __init__(self, options):
        super().__init__(options)
        self.digits = int(self.choice("digits", list("0123456789"), "2"))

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
