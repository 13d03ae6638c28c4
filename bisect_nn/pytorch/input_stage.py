"""The first stage: whether the deployed program's input is the example, and what side b makes of it if not."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bisect_nn.core.results import NO_LINE, Failure, Mismatch
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import mismatch_of
from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.pytorch.preparation import preparation_of, read_deployed
from bisect_nn.pytorch.routes.base import ModuleRoute
from bisect_nn.search.stages import Culprit

# What undoing may leave of the outputs' error. An 8-bit image has lost more than the tolerance.
LEFT_SHARE = 0.1


def faults_in(
    inputs: InputsArgument, sample: Sample, route: ModuleRoute, tolerance: Tolerance
) -> Iterator[Culprit | str]:
    """Yields a culprit for each input that changes the outputs, and a note for each that differs without doing so."""
    deployed = read_deployed(inputs, {name: own for names in route.namings[::-1] for own, name in names.items()})
    feeds, wanted = sample.feeds, route.b.outputs(sample)
    if isinstance(wanted, Failure):
        return  # the search finds out why

    def mismatch_with(name: str, value: np.ndarray) -> Mismatch | None:
        return mismatch_of(wanted, route.b.outputs(replace(sample, feeds={**feeds, name: value})), tolerance)

    for name, value in deployed.items():
        if (preparation := preparation_of(fetch_tensor(feeds[name]), value)) is None:
            continue
        if (mismatch := mismatch_with(name, value)) is None:
            yield f"--b-inputs holds other values for {name!r}, but they give the same outputs."
            continue
        title = f"The deployed program's input {name!r} differs from the example, and not by layout, order or scale"
        proof = "Side b gives other outputs on it than on the example."
        advice = "Check that both come from the same data, and are resized, cropped or tokenised in the same way."
        if preparation.undone is not None and preparation.differences:
            left = mismatch_with(name, preparation.undone)
            error = left and left.difference and left.difference.error
            before = (mismatch.difference and mismatch.difference.error) or 1.0
            if left is None or (error and error < LEFT_SHARE * before):
                title = f"The deployed program's input {name!r} has {', and '.join(preparation.differences)}"
                rest = f", but for a relative error of {error:.1g} from the input's fewer bits" if error else ""
                proof = f"With that undone, side b gives the outputs that it gives on the example{rest}."
                advice = "Prepare the input in the deployed program as the example is prepared."
        yield Culprit.at("input", NO_LINE, title, mismatch, advice, proof)
