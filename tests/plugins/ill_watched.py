"""The real TVM, with trouble planted in the watching of its runs."""

import os
import signal
from dataclasses import replace

from bisect_nn.backends.abilities import WatchedRun
from bisect_nn.backends.tvm.backend import Tvm


class IllWatched(Tvm):
    name = "illwatched"
    options_help = {"trouble": "plan, error or crash"}  # noqa: RUF012

    def compile(self, job):
        run, trouble = super().compile(job), self.options["trouble"]
        if not isinstance(run, WatchedRun):
            return run

        def watched(feeds, see):
            run.watched(feeds, lambda name, value: see(name, value * 2))
            if trouble == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            raise RuntimeError("planted")

        return run.plain if trouble == "plan" else replace(run, watched=watched)
