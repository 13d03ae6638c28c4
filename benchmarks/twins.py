"""One published model against another: other attention, a decoder written anew, another release, and float16.

A plain run loads and runs both sides, one after the other. It is one process, or two where the interpreters differ.
"""

import argparse
import json
import runpy
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pytorch import measured

MODELS, DECODER = (Path(__file__).with_name(name) for name in ("twin_models.py", "own_decoder.py"))
# Each replaces a piece of one line of the decoder.
SLIPS = {
    "epsilon": ("+ 1e-5)", "+ 1e-6)"),
    "rotary base": ("100000.0 **", "10000.0 **"),
    "grouped heads": ("each.repeat_interleave(HEADS // GROUPS, 2)", "each.repeat(1, 1, HEADS // GROUPS, 1)"),
    "scale": ("math.sqrt(SIZE)", "math.sqrt(HEADS * SIZE)"),
    "mask": ("triu(start + 1)", "triu(start + 2)"),
    "activation": ("gate * gate.sigmoid()", "gate * (1.702 * gate).sigmoid()"),
}
LATE_SLIP = ("torch.arange(start, start + x.shape[1])", "torch.arange(x.shape[1]) + min(start, 24)")


def plain_run(functions):
    import torch

    example, modules = None, []
    for file, name, dtype in (each.split("|") for each in functions):
        built = runpy.run_path(file)[name]()
        module, example = (built[0], example or built[1]) if isinstance(built, tuple) else (built, example)
        modules.append(module.to(getattr(torch, dtype)) if dtype else module)
        with torch.no_grad():
            module(**example) if isinstance(example, dict) else module(*example)


def _cost(*command):
    began = time.perf_counter()
    _, peak, _ = measured(*command, pause=0.1)
    return time.perf_counter() - began, peak


def _cases(folder, old_python):
    """Yields the name, side a's function, side b's file and function or its option, and the faulty line."""
    for name in "minilm", "dinov2", "smollm2":
        yield f"{name}, sdpa against eager", name, (MODELS, f"{name}_eager"), None
    yield "decoder", "smollm2", (DECODER, "build"), None
    source = DECODER.read_text()
    for k, (name, (old, new)) in enumerate([*SLIPS.items(), ("late position", LATE_SLIP)]):
        (file := folder / f"decoder_{k}.py").write_text(source.replace(old, new))
        line = source[: source.index(old)].count("\n") + 1
        if name in SLIPS:
            yield f"decoder, {name}", "smollm2", (file, "build"), line
        else:
            yield f"16 tokens, {name}", "generating", (file, "generating"), line
            yield f"128 tokens, {name}", "generating_long", (file, "generating_long"), line
    yield "16 tokens", "generating", (DECODER, "generating"), None
    yield from [("dinov2, two releases", "dinov2_eager", f"python={old_python}", None)] if old_python else ()
    yield "flan-t5, float16", "flan_t5", "dtype=float16", None
    yield "minilm, float16", "minilm", "dtype=float16", None
    yield "smollm2, bfloat16", "smollm2", "dtype=bfloat16", None


def _plain(python, a, b):
    own, command = f"{MODELS}|{a}|", ("-m", "benchmarks.twins", "--plain")
    if isinstance(b, tuple):
        return _cost(python, *command, own, "{}|{}|".format(*b))
    key, _, value = b.partition("=")
    if key == "dtype":
        return _cost(python, *command, own, own + value)
    return tuple(map(sum, zip(_cost(python, *command, own), _cost(value, *command, own), strict=True)))


def _row(python, a, b, line, out, floors):
    key = a, b[1] if isinstance(b, tuple) else b
    floor, plain_peak = floors[key] = floors.get(key) or _plain(python, a, b)
    side = "pytorch:" + ("model={}:{}".format(*b) if isinstance(b, tuple) else b)
    seconds, peak = _cost(
        sys.executable, "-m", "bisect_nn", f"{MODELS}:{a}", "--b", side, "--python", python, "--out", out
    )
    report = json.loads((out / "report.json").read_text())
    places = [each["pytorch_b"] or each["pytorch"] for each in report["findings"]]
    said = ", ".join(f"{Path(each['file']).name}:{each['line']}" for each in places)
    said = said if line is None else "right" if [each["line"] for each in places] == [line] else f"**wrong**: {said}"
    return (
        report["verdict"],
        said,
        f"{seconds:.0f}",
        f"{seconds / floor:.1f}",
        f"{peak:.0f}",
        f"{peak / plain_peak:.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the rows whose name holds one of these")
    parser.add_argument("--python", default=sys.executable, help="of the environment that has transformers")
    parser.add_argument("--old-python", help="of one with transformers 4.44")
    parser.add_argument("--plain", nargs="+", help=argparse.SUPPRESS)
    arguments, floors = parser.parse_args(), {}
    if arguments.plain:
        return plain_run(arguments.plain)
    print("| Sides | Verdict | Line | s | Plain runs | Peak MB | Of a plain run's |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for k, (name, *case) in enumerate(_cases(Path(folder), arguments.old_python)):
            if any(part in name for part in arguments.names or [""]):
                cells = _row(arguments.python, *case, Path(folder, str(k)), floors)
                print("|", " | ".join((name, *cells)), "|", flush=True)
    return None


if __name__ == "__main__":
    main()
