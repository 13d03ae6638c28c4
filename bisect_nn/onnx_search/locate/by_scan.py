"""`--strategy auto`: explains a difference with one run of a slow side, and leaves the rest to bisection."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import SIDES, SideName
from bisect_nn.core.scope import Scope, in_parallel, result_of
from bisect_nn.core.side import Outputs
from bisect_nn.core.tolerance import Tolerance, compare_all, magnitude
from bisect_nn.graph.index import Nodes
from bisect_nn.onnx_search.locate import causes
from bisect_nn.onnx_search.locate.by_bisection import bisect_region, locate_around, unsteady_side
from bisect_nn.onnx_search.locate.ledger import Fault, Ledger, State
from bisect_nn.onnx_search.locate.same_pattern import failing_places, signature
from bisect_nn.onnx_search.locate.scanner import Scan, Scanner, noise_site
from bisect_nn.onnx_search.locate.search import Search
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.search.values import is_finite
from bisect_nn.workers.runner import Result

# A fault that shows at a node but needs more of its ancestors than this is left to bisection.
MOST_ANCESTORS = 32


def locate(search: Search, ledger: Ledger) -> None:
    """Scan for faults. Nodes count as agreeing only if it saw them all, and what it found explains the difference."""
    rest, nodes, scanner, pair = ledger.rest, ledger.region, search.scanner, search.pair
    assert rest is not None
    ledger.scanned.update(nodes)
    if scanner is None or not scanner.specs or not search.recording.is_believed:
        return
    quick = suspect_quick_sides(pair, rest.results, search.recording)
    if (rest.mismatch and rest.mismatch.side) or unsteady_side(rest.case, pair, quick):
        return
    search.progress.update("scan")
    with Scope() as scope:
        started = scanner.start(scope, lambda: search.recording)
        bisected = [scope.start(bisect_against_believed, search, spec, nodes) for spec in quick]
        scans = list(filter(None, map(result_of, started)))
        groups = in_parallel(lambda group: _confirm(search, set(nodes), group), _suspect_groups(search, scans))
        is_complete = all([_adopt(search, ledger, future.result()) for future in bisected])  # noqa: C419
    for fault, _ in groups:
        _add(ledger, fault)
    ledger.scans += scans
    ledger.noise_sites += filter(None, (noise_site(search.graph, scan, search.recording, pair) for scan in scans))
    is_complete &= len(scans) == len(started) and all(is_explained for _, is_explained in groups)
    # Ops that each only round can still lead to an infinity, which a later op may turn into a number.
    is_complete &= bool(ledger.unsettled) or not any(scan.has_lone_infinity for scan in scans)
    # Behind a NaN that one side has made or swallowed, the scan saw the nodes on other values than they should get.
    is_complete &= not any(each.kind == "nonfinite" for scan in scans for each in scan.suspects.values())
    if is_complete and all(_is_faithful(scan, rest, pair) for scan in scans) and _unjudged_agree(search, ledger, scans):
        causes.settle(search, ledger)
        if causes.explain(search, ledger):
            ledger.mark(ledger.region, State.AGREES)  # on the side's own inputs it matches the believed side


def look_inside(search: Search, ledger: Ledger) -> None:
    """Scan for faults behind outputs that agree. A side of the believed runtime would repeat it, so is left out."""
    pair, nodes = search.pair, ledger.region
    if search.scanner is None or not search.graph.random.isdisjoint(nodes) or not search.recording.is_believed:
        return
    search.progress.update("scan")
    specs = [spec for spec in (pair.a, pair.b) if spec.name != pair.believed.spec.name or spec.rewriter]
    others = Scanner(search.graph, nodes, search.feeds, pair, [s for s in specs if s not in search.scanner.specs], {})
    with Scope() as scope:
        started = [scan for each in (search.scanner, others) for scan in each.start(scope, lambda: search.recording)]
        scans = list(filter(None, map(result_of, started)))
    for group in _suspect_groups(search, scans):
        _add(ledger, _confirm(search, set(nodes), group)[0])


def suspect_quick_sides(pair: Pair, results: Mapping[SideName, Result], recording: Recording) -> list[Spec]:
    """The quick sides, less those whose results the recording bears out."""

    def is_borne_out(outputs: Outputs) -> bool:
        recorded = {name: recording.values[name] for name in outputs if name in recording.values}
        return len(recorded) == len(outputs) and not compare_all(recorded, outputs, pair.tolerance)

    return [pair.spec(side) for side in pair.quick_sides if not all(map(is_borne_out, results[side].runs))]


def bisect_against_believed(search: Search, spec: Spec, nodes: Nodes) -> Ledger | None:
    """Bisect a quick side, where a probe costs milliseconds. None when that did not get to the end."""
    believed, ledger = search.recording.runner, Ledger.of_only(search.graph, nodes)
    progress, stage = replace(search.progress, listener=None), f"{spec.public} against {believed.public}"
    own = replace(search, pair=replace(search.pair, a=believed, b=spec), progress=progress, stage=stage)
    try:
        if spec != believed:
            bisect_region(own, ledger)
    except Stuck:
        return None
    return None if ledger.rest and not ledger.rest.agrees else ledger


def _adopt(search: Search, ledger: Ledger, against_believed: Ledger | None) -> bool:
    """Whether all that was found against the believed side also shows between the two sides."""
    if against_believed is None:
        return False
    ledger.noise_sites += against_believed.noise_sites
    is_real = search.prober.differs(beyond_rounding=True)
    confirmed = [fault for fault in against_believed.unsettled if is_real(fault.places[0])]
    for fault in confirmed:
        _add(ledger, fault)
    return len(confirmed) == len(against_believed.unsettled)


def _add(ledger: Ledger, fault: Fault | None) -> None:
    if fault and (places := tuple(filter(ledger.unpinned.issuperset, fault.places))):
        ledger.add_fault(Fault(places))


def _is_faithful(scan: Scan, outcome: Outcome, pair: Pair) -> bool:
    """Exposing tensors blocks fusions. Only if the outputs stayed the same did the scan see the real run."""
    plain = outcome.results[next(side for side in SIDES if pair.spec(side) == scan.spec)].outputs
    shown = {name: value for name, value in plain.items() if name in scan.own}
    return not compare_all(shown, scan.own, Tolerance()) and not compare_all(shown, scan.own, pair.tolerance)


def _suspect_groups(search: Search, scans: Sequence[Scan]) -> list[dict[int, float]]:
    """Suspects with the same op, attributes, dtypes and kind, each with its error."""
    groups: dict[Hashable, dict[int, float]] = {}
    for scan in scans:
        for node, difference in scan.suspects.items():
            if not _is_shared(search, scans, node):
                key = signature(search.graph, node, search.recording.values), difference.kind
                groups.setdefault(key, {})[node] = magnitude(difference)
    return list(groups.values())


def _is_shared(search: Search, scans: Sequence[Scan], node: int) -> bool:
    """Whether both sides part from the believed side here in the same way."""
    if len(scans) < 2:
        return False
    one, another = (scan.own for scan in scans)
    shown = {name: one[name] for name in search.graph.used_writes(node) if name in one}
    return not compare_all(shown, another, search.pair.tolerance)


def _confirm(search: Search, region: set[int], group: dict[int, float]) -> tuple[Fault | None, bool]:
    """Confirm one suspect of a group with a slice on both sides. Also says if the group is explained."""
    prober = search.new_prober("confirm")
    is_real = prober.differs(beyond_rounding=True)
    candidates = list(dict.fromkeys([min(group), max(group, key=lambda node: group[node])]))
    if any(is_real([node]) for node in candidates):
        spared = _spared_a_nan(search, region, group)
        hidden = [node for k, node in enumerate(spared) if is_real([node], *([each] for each in spared[k + 1 : k + 9]))]
        return Fault(tuple((node,) for node in sorted([*group, *hidden]))), True
    if all(prober.probe([node]).differs for node in candidates):
        return None, True  # by rounding alone
    node = candidates[-1]
    nodes = locate_around(prober, region, [node, *search.graph.ancestors(node, region)[:MOST_ANCESTORS]])
    if nodes is None:
        return None, False
    places = failing_places(prober, nodes, region, is_real)
    return Fault(places), group.keys() <= {i for place in places for i in place}


def _spared_a_nan(search: Search, region: set[int], group: Collection[int]) -> list[int]:
    """An op that swallows a NaN keeps it from the later ones of its kind, which the scan then sees to be right."""
    graph, values = search.graph, search.recording.values

    def is_given_a_nan(node: int) -> bool:
        return not is_finite({name: values[name] for name in graph.reads[node] if name in values})

    kind = signature(graph, min(group), values)
    later = graph.descendants(group, region) if any(map(is_given_a_nan, group)) else ()
    return [k for k in sorted(later) if k not in group and signature(graph, k, values) == kind and is_given_a_nan(k)]


def _unjudged_agree(search: Search, ledger: Ledger, scans: Sequence[Scan]) -> bool:
    nodes = sorted(ledger.unpinned & {node for scan in scans for node in scan.unjudged})
    return not nodes or search.prober.probe(nodes).agrees
