"""What the fixes share whose result is an apply.py."""

from collections.abc import Sequence

from bisect_nn.commands.fix.results import Change, Fix, Part, Proof
from bisect_nn.core.errors import Stuck
from bisect_nn.pytorch.routes.capturing import module_of
from bisect_nn.pytorch.routes.two_modules import TwoModules
from bisect_nn.report.files import write_text
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.verdict import exit_code_of

SCRIPT = "fixed/apply.py"


def nothing_to_fix(search: RouteSearch) -> Fix:
    """For a search without a finding. Raises Stuck unless it has passed."""
    if exit_code_of(search.found.verdict, search.tolerance):
        raise Stuck(search.found.doubt.reason if search.found.doubt else "Rounding exceeds your tolerance.")
    return Fix("not_needed")


def fixed_by_script(
    fixed: TwoModules, proof: RouteSearch, source: str, changes: Sequence[Change], seconds_before: float | None
) -> Fix:
    """Writes the script, which is side b of `fixed`."""
    (fixed.run.staging / SCRIPT).parent.mkdir()
    write_text(fixed.run.staging / SCRIPT, source)
    found, example = proof.found, fixed.a.example
    sizes = tuple(each.dims for each in found.tried if isinstance(each.dims, dict))
    names = tuple(dict.fromkeys(name for dims in sizes for name in dims))
    seconds = {"a": fixed.a.seconds(example), "b": module_of(fixed.b).seconds(example)}
    new = found.compared - found.given
    shown = Proof("pytorch", found.given, new, names, found.error, seconds, {"b": seconds_before}, sizes)  # type: ignore[arg-type]
    return Fix("fixed", (Part(SCRIPT, "b", 0),), tuple(changes), proof=shown, notes=tuple(found.notes))
