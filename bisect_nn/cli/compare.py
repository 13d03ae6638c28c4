"""`bisect-nn compare`."""

import argparse
import tempfile
from pathlib import Path

from bisect_nn.backends.pool import Pool
from bisect_nn.backends.runner import Runner
from bisect_nn.backends.spec import TRUSTED, Spec, parse_spec
from bisect_nn.cli.arguments import settings_from
from bisect_nn.compare import output
from bisect_nn.compare.dumps import dump_path
from bisect_nn.compare.workflow import Request, Workflow
from bisect_nn.graph.inputs import input_files
from bisect_nn.report.files import json_text
from bisect_nn.report.folder import OutFolder
from bisect_nn.results import SIDES, Side
from bisect_nn.settings import Settings
from bisect_nn.tensors.compare import Tolerance


def run(arguments: argparse.Namespace) -> int:
    same_backend = {"b": arguments.a or Settings.a} if arguments.model_b else {}
    settings = settings_from(arguments, **same_backend)
    specs = dict(zip(SIDES, (settings.a, settings.b), strict=True))
    sides: dict[Side, Spec | Path] = {side: dump_path(spec) or parse_spec(spec) for side, spec in specs.items()}
    request = Request(
        model=arguments.model,
        sides=sides,
        model_b=arguments.model_b,
        corrections=arguments.map,
        inputs=arguments.inputs,
        shapes=arguments.shapes,
        seed=settings.seed,
        tolerance=Tolerance(settings.rtol, settings.atol),
        out=arguments.out,
    )
    protected = input_files([arguments.model, arguments.model_b, *sides.values()], arguments.inputs)
    with (
        Pool(arguments.jobs) as pool,
        OutFolder(arguments.out, protected, output.NAMES, adopted=arguments.map) as folder,
    ):
        pool.warm([TRUSTED, *(spec for spec in sides.values() if isinstance(spec, Spec))])
        workflow = Workflow(request, Runner(pool, settings.timeout))
        staging = Path(tempfile.mkdtemp(dir=pool.scratch))
        comparison = output.write_files(
            staging, workflow.run(), workflow.links, workflow.sample.feeds, arguments.input_layout
        )
        folder.publish(staging)
    if arguments.json:
        print(json_text(comparison), end="")
    else:
        output.print_comparison(comparison)
    return comparison.exit_code
