"""`fix` for torch.compile: a script that compiles all but the guilty pass, or the smallest part."""

import ast
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import product
from pathlib import Path

from bisect_nn.commands.fix.results import Change, Cost, Fix
from bisect_nn.commands.fix.scripts import fixed_by_script, nothing_to_fix
from bisect_nn.core.errors import Stuck
from bisect_nn.core.scope import raise_if_stopped
from bisect_nn.pytorch.compiled import Source
from bisect_nn.pytorch.method import searched
from bisect_nn.pytorch.request import Request
from bisect_nn.pytorch.routes.compile import Compile
from bisect_nn.report.files import write_text
from bisect_nn.report.repro import script_from
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.stages import Culprit
from bisect_nn.search.verdict import exit_code_of

MOST_ROUNDS = 4


def fix_compiled(route: Compile, first: RouteSearch, request: Request, seconds_before: float | None) -> Fix:
    """Raises Stuck when no script passes all that `agree` covers."""
    culprits, obstacle = list(first.found.culprits), ""
    if not culprits:
        return nothing_to_fix(first)
    for turn in range(1, MOST_ROUNDS):
        for source, changes in dict(_scripts(route, culprits, len(first.found.culprits))).items():
            write_text(path := Path(tempfile.mkdtemp(dir=route.run.runner.scratch), "apply.py"), source)
            fixed = Compile(route.a, route.spec, route.run, script=str(path))
            proof = searched(fixed, request, first.seed + turn, locates=False)
            raise_if_stopped()
            if not exit_code_of(proof.found.verdict, proof.tolerance):
                return fixed_by_script(fixed, proof, source, changes, seconds_before)
            obstacle = proof.found.doubt.reason if proof.found.doubt else "the result still differs from eager mode"
        # Other sizes and values may show faults that the first search did not come to.
        kept = tuple(line for each in culprits for line in each.lines)
        rest = Compile(route.a, route.spec, route.run, plan=replace(route.how.plan, kept=kept))
        known = {each.line.position for each in culprits}
        further = searched(rest, request, first.seed + turn).found.culprits
        if not (new := [each for each in further if each.line.position not in known]):
            break
        culprits += new
    raise Stuck(f"With the lines of the findings left to eager mode, {obstacle}")


def _scripts(route: Compile, culprits: Sequence[Culprit], listed: int) -> Iterator[tuple[str, list[Change]]]:
    """Those that leave most to the compiler come first. The first `listed` culprits are in the report."""
    arguments = route.arguments
    for uses_switches, is_recursive in product((True, False), (False, True)):
        options, lines, modules, changes = dict(arguments.get("options", {})), list[Source](), [], []
        for number, culprit in enumerate(culprits, 1):
            passes, line = culprit.finding.passes, culprit.line
            if uses_switches and passes and all(name.startswith(("pass ", "option ")) for name in passes):
                options |= _without(passes, options)
                name, summary = "without_pass", f"it is compiled without the {' and the '.join(passes)}"
            elif culprit.lines:
                lines += culprit.lines
                name, summary = (
                    "eager_lines",
                    f"{f'{line.file}:{line.line}' if line.line else line.module} runs in eager mode",
                )
                summary += f", with {len(culprit.lines) - 1} more lines before it" if culprit.lines[1:] else ""
            else:
                modules.append(line.module)
                name, summary = "eager_module", f"the forward of {line.module or 'the module'} runs in eager mode"
            changes.append(
                Change(name, summary, (), culprit.finding.title, number if number <= listed else None, "a", Cost())
            )
        source = script_from(
            "apply.py.jinja",
            partly=files("bisect_nn.pytorch").joinpath("hosted/partly.py").read_text("utf-8").split('"""\n', 1)[1],
            lines=[ascii(line) for line in dict.fromkeys(lines)],
            modules=ascii(list(dict.fromkeys(modules))) if modules else "",
            recursive=is_recursive,
            backend=arguments.get("backend"),
            name=ascii(arguments.get("backend")),
            options=ascii(options),
            dynamic=f", dynamic={arguments['dynamic']}" if "dynamic" in arguments else "",
        )
        yield source, changes


def _without(switches: Sequence[str], options: dict[str, object]) -> dict[str, object]:
    """Inductor's own options for these switches."""
    names = [name.removeprefix("pass ") for name in switches if name.startswith("pass ")]
    settings = (name.removeprefix("option ").partition("=") for name in switches if name.startswith("option "))
    disabled = ",".join(filter(None, [str(options.get("disabled_passes", "")), *names]))
    return {key: ast.literal_eval(value) for key, _, value in settings} | (
        {"disabled_passes": disabled} if names else {}
    )
