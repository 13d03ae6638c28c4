"""Xenova/all-MiniLM-L6-v2 in int8, by several tools. Usage: python -m benchmarks.precision_int8 [ROW...]

ours             precision --to int8-dynamic, with 1 - cosine of the sentence's embedding as its metric
ours-default     the same with no metric and the default limit
dynamic          ONNX Runtime's quantize_dynamic with its defaults
dynamic-tuned    the same with per_channel and reduce_range
nncf             NNCF's quantize_with_accuracy_control, asked for the same cosine, and cut off after 400 CPU seconds

Each tool that takes samples gets the same 48 texts. Every result is then run here on 100 other sentences, one at a
time, on one thread and in turns with the others. A sentence's time is the least of five. Needs the `bench` extra.
"""

import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["NNCF_CI"] = "1"
sys.modules["openvino_telemetry"] = sys.modules["openvino.tools.ovc"] = None  # so that NNCF can send nothing

import numpy as np  # noqa: E402
import onnx  # noqa: E402
import onnxruntime as ort  # noqa: E402

import bisect_nn  # noqa: E402
from bisect_nn.commands.precision.output import describe  # noqa: E402
from bisect_nn.report import terminal  # noqa: E402

MINILM, LEAST_COSINE, ROUNDS = "Xenova/all-MiniLM-L6-v2", 0.99, 5
NNCF_CPU_SECONDS = 400
GIVEN = """The night train to the coast leaves at ten past nine. | Could you send me the invoice for last month?
Bees carry pollen from one flower to the next. | Our build fails whenever the cache is cold. | Thanks!
She planted tomatoes along the south wall of the garden. | The river froze early that winter.
How long should I boil an egg? | Interest rates rose for the third time this year. | cheap flights to lisbon
The museum is closed on Mondays and public holidays. | He missed the penalty in the last minute.
Please restart the router and try again. | A thin crescent moon hung over the harbour. | Room 12B, 4th floor
Take two tablets with water after meals. | The jury could not agree on a verdict. | I hated the ending.
Glaciers grind rock into a fine grey flour. | My daughter is learning the cello. | Why is the sky blue?
The treaty was signed in 1648 after four years of talks. | Your parcel is on its way. | Prime numbers never run out."""
UNSEEN = """The bakery on the corner sells out of rye by noon. | Is there a pharmacy open on Sunday? | Good morning.
Volcanic soil is good for growing coffee. | The printer jams on every second page. | best hiking boots for wide feet
We moved the meeting to Thursday at 3 pm. | Owls can turn their heads a long way round. | What does this rash mean?
The landlord has not returned my deposit. | Stir the sauce until it coats the spoon. | Error 503: service unavailable
Her second novel is set in a mining town. | The bridge will be shut for repairs until May. | No, not really.
Copper conducts heat better than steel. | I forgot my password again. | The choir rehearses in the old chapel.
Turnout was lower than at the previous election. | Keep the wound clean and dry. | How do tides work?
The striker signed a five-year contract. | Fog delayed all departures this morning. | Refunds take 7-10 working days.
A sorted list can be searched in logarithmic time. | The puppy chewed through my charger. | Happy birthday, Grandma!
Wheat prices fell after a record harvest. | This hotel was noisy but spotless. | convert 40 fahrenheit to celsius
The telescope found water vapour on a distant planet. | Sign both copies and keep one. | Who painted this ceiling?
My knee hurts when I climb stairs. | The council voted to plant two thousand trees. | Batteries are not included.
Salmon return to the stream where they hatched. | The exam covers chapters four to nine. | Turn left at the lighthouse.
Nobody expected the sequel to be so funny. | The pension fund sold its shares in the airline. | Mind the gap.
Roman roads were laid on several layers of stone. | Can I bring a bicycle on the ferry? | The soup needs more salt.
He apologised, and they never spoke of it again. | Solar panels lose a little power each year. | I love this song.
The union called off the strike at midnight. | Antibiotics do nothing against a virus.
Although the forecast promised sun, it rained from breakfast until long after the last guests had driven home.
Which of these two laptops has the better screen? | Sand dunes creep a few metres every year. | Out of office
The orchestra tuned up while latecomers looked for their seats. | Do not iron. | how to descale a kettle
If the balance is not paid within thirty days, we may suspend the account and charge interest on what is owed.
Two climbers were rescued from the north face. | The index is rebuilt each night at 02:00. | See you there?
My grandfather mended clocks for a living. | Exports of timber have doubled since 2015. | Vegan options available
The patient reports dizziness on standing, but no chest pain, and has not changed her medication since March.
A comet's tail always points away from the sun. | Where can I park a camper van overnight? | Wet paint
The goalkeeper saved three shots in extra time. | These shoes fell apart after a month. | Yes, please.
Monks copied the manuscript by hand over eleven winters. | Let the dough rest for an hour. | SKU 48-771, blue, XL
Because the lock is released before the write finishes, a second thread can read a record that is only half there.
Rents in the old town have become unaffordable. | Who won the marathon last year? | Hedgehogs hibernate.
The judge adjourned the hearing until Friday. | I can't hear you, the line is terrible. | jazz bars near the station
Coral turns white when the sea gets too warm. | Please wipe your feet. | The lift is out of order again.
She read the letter twice, folded it into her coat pocket, and walked down to the quay without telling anyone.
Every triangle fits inside exactly one circle through its corners. | Is tap water safe here? | Well done, team!
The minister resigned over the leaked memo. | Tighten the four bolts in a cross pattern. | symptoms of low iron
Children under twelve travel free at weekends and during the school holidays, provided that an adult goes with them.
The vineyard lost half its crop to a late frost. | Unsubscribe me from this list. | That was a terrible idea.
Our flight was diverted to a small airfield in the hills. | Light takes eight minutes to reach us from the sun.
The library now lends tools as well as books. | Moss grows on the shaded side. | Can you spell that?"""


def sentences_in(text):
    return [sentence.strip() for sentence in text.replace("\n", "|").split("|")]


def with_pairs(alone):
    """Each sentence alone, and each joined with the seventh after it."""
    return alone + [f"{first} {second}" for first, second in zip(alone, alone[7:] + alone[:7], strict=True)]


def tokenised(texts):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    ids = [np.array([tokenizer.encode(text).ids], np.int64) for text in texts]
    return [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)} for x in ids]


def cosine(a, b):
    """Of the sentence embeddings, which are the means over the tokens."""
    a, b = (states[0].mean(0, dtype=np.float64) for states in (a, b))
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def cosine_distance(expected, got, inputs):
    return 1 - cosine(expected["last_hidden_state"], got["last_hidden_state"])


def session_of(model):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model, options)


def outputs(session, samples):
    return [session.run(None, feeds)[0] for feeds in samples]


def ours(source, target, given, **flags):
    result = bisect_nn.precision(source, "int8-dynamic", b="ort", inputs=given, out=target.with_suffix(""), **flags)
    terminal.show(describe(result))
    shutil.copy(result.out / result.result, target)


def dynamic(source, target, given, **options):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, **options)


def with_nncf(source, target, given):
    import nncf
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

    model = onnx.version_converter.convert_version(onnx.load(source), 13)  # for per-channel weights
    model = SymbolicShapeInference.infer_shapes(model, auto_merge=True)  # NNCF asks for the tensors' shapes
    deadline = time.process_time() + NNCF_CPU_SECONDS
    items = list(zip(given, outputs(session_of(source), given), strict=True))

    def validate(candidate, some):
        if time.process_time() > deadline:  # it has no time limit of its own, and ends once it is told all is well
            print("NNCF is cut off")
            return 1.0, [1.0 for _ in some]
        session = session_of(candidate.SerializeToString())
        cosines = [cosine(expected, session.run(None, feeds)[0]) for feeds, expected in some]
        return min(cosines), cosines

    data = nncf.Dataset(items, lambda item: item[0])
    flags = {"max_drop": 1 - LEAST_COSINE, "model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(items)}
    flags["advanced_accuracy_restorer_parameters"] = nncf.AdvancedAccuracyRestorerParameters(ranking_subset_size=12)
    onnx.save(nncf.quantize_with_accuracy_control(model, data, data, validate, **flags), target)


ROWS = {
    "ours": partial(ours, metric=cosine_distance, max_error=1 - LEAST_COSINE),
    "ours-default": ours,
    "dynamic": dynamic,
    "dynamic-tuned": partial(dynamic, per_channel=True, reduce_range=True),
    "nncf": with_nncf,
}


def main():
    from huggingface_hub import hf_hub_download

    given, unseen = tokenised(with_pairs(sentences_in(GIVEN))), tokenised(sentences_in(UNSEEN))
    with tempfile.TemporaryDirectory() as folder:
        source = Path(shutil.copy(hf_hub_download(MINILM, "onnx/model.onnx"), folder))
        files, spent = {"float32": source}, {"float32": 0.0}
        for row in sys.argv[1:] or ROWS:
            files[row], started = Path(folder, f"{row}.onnx"), time.perf_counter()
            ROWS[row](source, files[row], given)
            spent[row] = time.perf_counter() - started
        sessions = {row: session_of(path) for row, path in files.items()}
        got = {row: outputs(session, unseen) for row, session in sessions.items()}
        times = {row: np.zeros((ROUNDS, len(unseen))) for row in files}
        for turn, k, row in itertools.product(range(ROUNDS), range(len(unseen)), files):
            started = time.perf_counter()
            sessions[row].run(None, unseen[k])
            times[row][turn, k] = time.perf_counter() - started
        print(f"{len(given)} texts given, {len(unseen)} sentences unseen, load average {os.getloadavg()[1]:.1f}")
        print(f"| Model | MB | ms a sentence | Least cosine | Mean cosine | Below {LEAST_COSINE} | s to make |")
        for row, path in files.items():
            cosines = list(map(cosine, got["float32"], got[row]))
            print(
                f"| {row} | {path.stat().st_size / 1e6:.1f} | {1000 * times[row].min(0).mean():.1f} | "
                f"{min(cosines):.4f} | {statistics.mean(cosines):.4f} | {sum(c < LEAST_COSINE for c in cosines)} | "
                f"{spent[row]:.0f} |"
            )


if __name__ == "__main__":
    main()
