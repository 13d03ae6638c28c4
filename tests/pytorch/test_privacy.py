"""A repro that says it holds nothing of the user's holds none of the numbers that are planted everywhere."""

import random
import re

import numpy as np
import pytest

from bisect_nn.report.text import retained_sentence
from tests.pytorch.models import small

pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("ignore")]

# Tracing loses each write through a view, so all of these end up in the repro.
STEPS = [
    "mul_(self.uniform)",
    "add_(self.lone.item())",
    "add_(account)",
    "add_(int(account))",
    "mul_(self.lone)",
    "add_(self.varied)",
    "sub_(T(self.varied.tolist()))",
    "clamp_(-self.lone.item(), self.lone.item())",
    "add_(self.uniform, alpha=self.lone.item())",
    "add_(torch.full((8,), self.lone.item()))",
    "add_(self.count)",
    "add_(self.count % 1000)",
    "add_(x.view(-1))",
]


@pytest.mark.parametrize("seed", range(12))
def test_no_planted_number_is_in_what_is_attached(search, seed):
    draw = random.Random(seed)
    uniform, lone, varied, fed = (draw.randrange(1001, 9999) | 1 for _ in range(4))
    account, count = draw.randrange(10**6, 10**7) | 1, draw.randrange(1001, 9999) | 1
    setup = (
        f"net.uniform, net.lone = nn.Parameter(torch.full((8,), 0.{uniform}3)), nn.Parameter(T(0.{lone}3)); "
        f"net.varied, net.count = nn.Parameter(torch.arange(8) + 0.{varied}3), {count}"
    )
    chain = ".".join([STEPS[seed], *draw.sample(STEPS, 2)])
    source = small(
        f"y = x.tanh()\ny.view(-1).{chain}\nreturn y",
        setup=setup,
        x=f"torch.full((2, 4), 0.{fed}3)",
        account=f"T([{account}])",
    )
    report = search(source)
    finding = report.findings[0]
    assert retained_sentence(finding).startswith("It holds none")
    folder = report.out / finding.repro
    text = "".join(file.read_text() for file in folder.iterdir() if file.suffix in (".py", ".md"))
    text += "".join(str(array.tolist()) for file in folder.glob("*.npz") for array in np.load(file).values())
    assert not re.search(rf"\.({uniform}|{lone}|{varied}|{fed})[23]|{account}|\b{count}\b", text)
