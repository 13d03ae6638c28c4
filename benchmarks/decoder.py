"""Fixes SmolLM2-135M, exported with a key-value cache, and generates with it on TVM from one compile.

Usage: python -m benchmarks.decoder FOLDER [--exporter dynamo|legacy] [--layers N] [FLAGS OF FIX]

The export needs torch, transformers and onnxscript, and downloads the model from Hugging Face. FOLDER keeps it for
the next run. The exit code is 0 when TVM's greedy tokens are those of the original on ONNX Runtime.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnx

from benchmarks.search import TOOL

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
TOKENS = 32


def export(path, exporter, layers):
    import torch
    import transformers

    cut = {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, **cut).eval()
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(NAME)
    caches = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, *past):
            cache = transformers.DynamicCache()
            for layer in range(config.num_hidden_layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(ids, mask, positions, cache).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    ids, text = torch.tensor([prompt[:8], prompt[-8:]]), {0: "batch", 1: "seq"}
    inputs = {
        "input_ids": (ids[:, 5:].contiguous(), text),
        "attention_mask": (torch.ones_like(ids), {0: "batch", 1: "total_seq"}),
        "position_ids": (torch.arange(5, 8).repeat(2, 1), text),
    }
    with torch.no_grad():
        past = [each for layer in model(ids[:, :5]).past_key_values.layers for each in (layer.keys, layer.values)]
        for name, value in zip(caches, past, strict=True):
            inputs[f"past_key_values.{name}"] = value.contiguous(), {0: "batch", 2: "past_seq"}
        values, axes = zip(*inputs.values(), strict=True)
        outputs = {"logits": text} | {f"present.{name}": {0: "batch", 2: "total_seq"} for name in caches}
        how = {"dynamic_shapes": (*axes[:3], axes[3:]), "verbose": False}
        if exporter == "legacy":
            how = {"dynamo": False, "opset_version": 17, "dynamic_axes": dict(zip(inputs, axes, strict=True)) | outputs}
        torch.onnx.export(Step().eval(), values, path, input_names=list(inputs), output_names=list(outputs), **how)
    np.savez(path.with_suffix(".npz"), **{name: value.numpy() for name, value in zip(inputs, values, strict=True)})
    tokenizer.backend_tokenizer.save(str(path.with_suffix(".tokenizer.json")))
    path.with_suffix(".json").write_text(json.dumps(prompt))


def on_ort(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda feeds: session.run(None, feeds)


def on_tvm(path):
    """As a user of TVM writes it: no shapes are given, so every dim stays dynamic."""
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    warnings.filterwarnings("ignore", "Renaming name")
    main = tvm.relax.VirtualMachine(tvm.compile(from_onnx(onnx.load(path)), target="llvm"), tvm.cpu())["main"]
    return lambda feeds: [each.numpy() for each in main(*map(tvm.runtime.tensor, feeds.values()))]


def generate(run, prompt, sample):
    """The greedy tokens from an empty cache, and the seconds that each took."""
    cache = {name: value[:1, :, :0] for name, value in sample.items() if name.startswith("past")}
    tokens, seconds, new = [], [], prompt
    while len(tokens) < TOKENS:
        total, started = len(prompt) + len(tokens), time.perf_counter()
        text = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - len(new), total)[None],
        }
        logits, *present = run(text | cache)
        seconds.append(time.perf_counter() - started)
        cache, new = dict(zip(cache, present, strict=True)), [int(logits[0, -1].argmax())]
        tokens += new
    return tokens, seconds


def main(folder, exporter, layers, flags):
    from tokenizers import Tokenizer

    path = folder / f"smollm2-{layers or 'all'}-{exporter}.onnx"
    if not path.with_suffix(".json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(path, exporter, layers)
    out, sample = path.with_suffix(""), dict(np.load(path.with_suffix(".npz")))
    done = subprocess.run([*TOOL, "fix", path, "--inputs", path.with_suffix(".npz"), "--out", out, *flags])
    fix = json.loads((out / "report.json").read_text())["fix"]
    if done.returncode or fix["status"] != "fixed":
        return f"The status is {fix['status']}."
    prompt, tokenizer = json.loads(path.with_suffix(".json").read_text()), path.with_suffix(".tokenizer.json")
    answers = []
    for name, load, model in ("ONNX Runtime", on_ort, path), ("TVM", on_tvm, out / fix["parts"][0]["model"]):
        started = time.perf_counter()
        run = load(model)
        loading = time.perf_counter() - started
        tokens, seconds = generate(run, prompt, sample)
        print(f"{name}: one compile of {loading:.0f} s, then {1000 * statistics.median(seconds[1:]):.0f} ms a token")
        print(f"  {Tokenizer.from_file(str(tokenizer)).decode(tokens)!r}")
        answers.append(tokens)
    same = sum(a == b for a, b in zip(*answers, strict=True))
    print(f"{same} of {TOKENS} tokens are the same.")
    return int(same < TOKENS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--exporter", choices=["dynamo", "legacy"], default="dynamo")
    parser.add_argument("--layers", type=int, help="only the first so many, for a quick try")
    arguments, flags = parser.parse_known_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    sys.exit(main(arguments.folder, arguments.exporter, arguments.layers, flags))
