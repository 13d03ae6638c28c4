"""Measures `bisect-nn precision`. Usage: python -m benchmarks.precision [--mcpu CPU] [ROW...]

minilm        Xenova/all-MiniLM-L6-v2 in float16 on TVM, from one sentence
minilm-8      the same from eight sentences, of which three are kept unseen
peer          onnxconverter-common's auto_convert_mixed_precision on that one sentence, as it ships
peer-on-ort   its search, with ONNX Runtime's fork of its converter. It judges on ONNX Runtime; the errors are TVM's.
peer-on-tvm   the same, made to judge on TVM, and cut off after --peer-compiles
resnet        microsoft/resnet-18 in int8 on ONNX Runtime, from crops of scikit-image's photographs

It needs the `bench` extra, and for `resnet` torch, onnxscript and transformers. The errors are measured here again, by
the runtimes' own APIs, on the samples given and on unseen ones.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort

import bisect_nn
from bisect_nn.commands.precision.output import describe
from bisect_nn.graph.index import Graph
from bisect_nn.report import terminal
from bisect_nn.report.terminal import ProgressLine

MINILM, MINILM_LIMIT, RESNET_LIMIT, TOKENS = "Xenova/all-MiniLM-L6-v2", 0.003, 0.05, 14
SENTENCES = [
    "The night train to the coast leaves at ten past nine.",
    "Could you send me the invoice for last month?",
    "Bees carry pollen from one flower to the next.",
    "Our build fails whenever the cache is cold.",
    "She planted tomatoes along the south wall of the garden.",
    "The river froze early that winter.",
    "How long should I boil an egg?",
    "Interest rates rose for the third time this year.",
    "The museum is closed on Mondays and public holidays.",
    "He missed the penalty in the last minute.",
    "Please restart the router and try again.",
    "A thin crescent moon hung over the harbour.",
]
PHOTOGRAPHS = "astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png"


def minilm():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer, samples = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")), []
    for sentence in SENTENCES:
        tokens = [token for token in tokenizer.encode(sentence).ids if token][:TOKENS]
        ids = np.array([tokens + [0] * (TOKENS - len(tokens))], np.int64)
        samples.append({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": ids * 0})
    return Path(hf_hub_download(MINILM, "onnx/model.onnx")), samples


def export_resnet(path):
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, input_names=["image"], external_data=False)


def crops(count, seed):
    from PIL import Image

    folder, rng = Path(importlib.util.find_spec("skimage").origin).with_name("data"), np.random.default_rng(seed)
    for k in range(count):
        image = Image.open(folder / PHOTOGRAPHS[k % len(PHOTOGRAPHS)]).convert("RGB")
        side = int(min(image.size) * rng.uniform(0.6, 1))
        left, top = (int(rng.integers(0, length - side + 1)) for length in image.size)
        pixels = np.asarray(image.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"image": pixels.transpose(2, 0, 1)[None].astype(np.float32)}


def on_ort(model, samples):
    session = ort.InferenceSession(model.SerializeToString())
    return [session.run(None, feeds)[0] for feeds in samples]


def on_tvm(model, samples, mcpu):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    ordered = Graph(model, Path()).nodes  # the peer's converter leaves them unsorted
    del model.graph.node[:]
    model.graph.node.extend(ordered)
    module = from_onnx(model, shape_dict={name: list(value.shape) for name, value in samples[0].items()})
    target = tvm.target.Target({"kind": "llvm", "mcpu": mcpu} if mcpu else "llvm")
    main = tvm.relax.VirtualMachine(tvm.compile(module, target=target), tvm.cpu())["main"]
    return [main(*map(tvm.runtime.tensor, feeds.values())).numpy() for feeds in samples]


def error(expected, got):
    return float(np.abs(got - expected).max() / np.abs(expected).max())


def show(row, path, mixed, run, given, unseen, kept, compiles, seconds):
    samples = [*given, *unseen]
    errors = list(map(error, on_ort(onnx.load(path), samples), run(mixed, samples)))
    print(
        f"{row}: error {max(errors[: len(given)]):.2g}, on {len(unseen)} unseen samples "
        f"{max(errors[len(given) :]):.2g}; {kept} kept; {compiles}; {seconds:.0f} s",
        flush=True,
    )


def ours(row, path, to, backend, run, limit, given, unseen):
    with ProgressLine() as line:
        result = bisect_nn.precision(path, to, b=backend, inputs=given, max_error=limit, timeout=3600, progress=line)
    terminal.show(describe(result))
    mixed = onnx.load(result.out / result.result)
    shutil.rmtree(result.out)
    compiles = f"{result.compiles['b']} compiles on {backend}"
    show(row, path, mixed, run, given, unseen, len(result.keep), compiles, result.elapsed)


class CutOff(Exception):
    pass


def peer(row, path, run, sample, unseen, tvm_compiles=None):
    """Its block list holds Constants and integer nodes too. As in bisect-nn's list, those are not counted."""
    from onnxconverter_common import auto_mixed_precision, float16
    from onnxruntime.transformers import float16 as fork

    convert = (float16 if row == "peer" else fork).convert_float_to_float16
    run_on_ort = auto_mixed_precision.get_tensor_values_using_ort
    attempts, passed = [], []

    def converting(model, node_block_list, **options):
        if len(attempts) == tvm_compiles:
            raise CutOff
        attempts[-1:] = [None] * len(attempts[-1:])  # each holds a whole model
        attempts.append((node_block_list, convert(model, node_block_list=node_block_list, **options)))
        return attempts[-1][1]

    def running(model, feeds, *arguments):
        return run(model, [feeds]) if attempts and tvm_compiles else run_on_ort(model, feeds, *arguments)

    def is_close(expected, got):
        if (is_met := error(expected[0], got[0]) <= MINILM_LIMIT) and attempts:
            passed[:] = attempts[-1]
            print(f"attempt {len(attempts)} passes with {len(passed[0])} listed", file=sys.stderr)
        return is_met

    model, started, ending = onnx.load(path), time.perf_counter(), ""
    with (
        mock.patch.object(float16, "convert_float_to_float16", converting),
        mock.patch.object(auto_mixed_precision, "get_tensor_values_using_ort", running),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            auto_mixed_precision.auto_convert_mixed_precision(model, sample, is_close, keep_io_types=True)
        except CutOff:
            ending = ", then cut off"
        except ort.capi.onnxruntime_pybind11_state.Fail as failure:
            ending = f", then {failure}"
    seconds = time.perf_counter() - started
    compiles = f"{len(attempts)} compiles on {'tvm' if tvm_compiles else 'ort'}{ending}"
    if not passed:
        print(f"{row}: no attempt met the limit; {compiles}; {seconds:.0f} s")
        return
    graph = onnx.shape_inference.infer_shapes(model).graph
    floats = {
        e.name for e in (*graph.value_info, *graph.output) if e.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    kept = sum(n.name in passed[0] and n.op_type != "Constant" and n.output[0] in floats for n in graph.node)
    show(row, path, passed[1], run, [sample], unseen, f"{kept} (of {len(passed[0])} listed)", compiles, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "rows", nargs="*", default=["minilm", "minilm-8", "peer", "peer-on-ort", "peer-on-tvm", "resnet"]
    )
    parser.add_argument("--peer-compiles", type=int, default=50)
    parser.add_argument(
        "--mcpu", help="for TVM. With haswell or later, float16 compiles and runs several times as fast"
    )
    arguments = parser.parse_args()
    spec, run = f"tvm:mcpu={arguments.mcpu}" if arguments.mcpu else "tvm", partial(on_tvm, mcpu=arguments.mcpu)
    for row in arguments.rows:
        if row == "resnet":
            with tempfile.TemporaryDirectory() as folder:
                export_resnet(path := Path(folder, "resnet18.onnx"))
                ours(row, path, "int8", "ort", on_ort, RESNET_LIMIT, list(crops(24, 0)), list(crops(24, 1)))
            continue
        path, samples = minilm()
        if row.startswith("peer"):
            peer(row, path, run, samples[0], samples[8:], arguments.peer_compiles if row == "peer-on-tvm" else None)
        else:
            ours(row, path, "fp16", spec, run, MINILM_LIMIT, samples[: 8 if row == "minilm-8" else 1], samples[8:])


if __name__ == "__main__":
    main()
