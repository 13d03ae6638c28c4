"""Uploaded files: streamed to disk, unpacked under a limit, and kept inside their folder."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from werkzeug.datastructures import FileStorage

from bisect_nn.commands.compare.device_files import raw_file_name
from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.files import npz_members
from bisect_nn.core.formats import by_content
from bisect_nn.pytorch.request import is_pytorch

MOST_FILES = 50_000
MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext")
_ONE_ARRAY = (".npy", ".bin", ".raw", ".pb")
_LITTER = ("__MACOSX", ".DS_Store", "Thumbs.db")


@dataclass(frozen=True)
class Limits:
    upload: int  # in MB
    unpacked: int

    @property
    def upload_bytes(self) -> int:
        return self.upload << 20

    @property
    def too_large(self) -> str:
        return (
            f"The upload is over the limit of {self.upload:,} MB or {MOST_FILES:,} files. "
            "Start the server with a larger --max-upload, or use the command line."
        )


class ArrivingFile:
    """One file of a request. It is closed once whole, since a dump has more files than a process may hold open."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.NamedTemporaryFile(dir=folder, delete=False)  # noqa: SIM115
        self.path, self.write, self.close = Path(self._file.name), self._file.write, self._file.close

    def seek(self, _: int) -> None:
        """Close the file, since the parser rewinds it only when it has all of it."""
        self.close()


def keep(files: Sequence[FileStorage], folder: Path, limits: Limits) -> None:
    """Put the files in the new `folder`, under their own names, which models and dumps rely on. Zips are unpacked."""
    folder.mkdir(parents=True)
    try:
        for file in files:
            assert isinstance(file.stream, ArrivingFile)
            name, arrived = file.filename or "", file.stream.path
            if name.lower().endswith(".zip"):
                _unpack(arrived, name, folder, limits)
            elif target := _target_path(folder, name):
                if target.suffix.lower() == ".npz" and zipfile.is_zipfile(arrived):
                    _unpack(arrived, name, None, limits)
                arrived.rename(target)
        if not files_in(folder):
            raise UsageError("The upload holds no file. Choose it again.")
    except BaseException:
        shutil.rmtree(folder)
        raise


def _unpack(path: Path, name: str, folder: Path | None, limits: Limits) -> None:
    """Without a folder, only check the size. No entry gives more bytes than it declares, and none becomes a link."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
            held = sum(file.stat().st_size for file in files_in(folder)) if folder else 0
            if held + sum(entry.file_size for entry in entries) > limits.unpacked << 20 or len(entries) > MOST_FILES:
                raise UsageError(
                    f"{name} unpacks to more than the limit of {limits.unpacked:,} MB or {MOST_FILES:,} files. "
                    "Start the server with a larger --max-unpacked, or use the command line."
                )
            for entry in entries:
                if folder and (target := _target_path(folder, entry.filename)):
                    with archive.open(entry) as source, target.open("xb") as copy:
                        shutil.copyfileobj(source, copy)
                    if target.suffix.lower() == ".npz" and zipfile.is_zipfile(target):
                        _unpack(target, entry.filename, None, limits)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise UsageError(f"{name} is damaged, encrypted or not a zip ({str(error)[:80]}). Pack it again.") from None


def _target_path(folder: Path, name: str) -> Path | None:
    """None for what a file manager leaves behind."""
    parts = name.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or "\0" in name:
        raise UsageError(f"The name {name!r} leads out of the upload's folder. Pack the files without such paths.")
    if any(part in _LITTER for part in parts):
        return None
    target = folder.joinpath(*parts)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            raise UsageError(f"The upload holds {name!r} twice. Send each file once.")
    except (OSError, UnicodeError):
        raise UsageError(f"{name[:200]!r} cannot be a file's name here. Rename it.") from None
    return target


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def innermost(folder: Path) -> Path:
    """What a user would have named on the command line: a zip of one folder or one file stands for that."""
    while folder.is_dir() and len(entries := list(folder.iterdir())) == 1:
        folder = entries[0]
    return folder


@lru_cache(1000)
def described(folder: Path) -> str:
    """An upload's files in a few words. It never changes, and a dump may have thousands, so this is cached."""
    names = [file.name for file in files_in(folder)]
    return ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")


def dump_in(folder: Path) -> Path:
    path = innermost(folder)
    return path if path.is_dir() or path.suffix.lower() in (".npz", ".json") else path.parent


def input_sources(folder: Path, inputs: Sequence[str], replaced: Container[str]) -> list[str]:
    """Every file as a value of `--inputs`, but for the `replaced` inputs. One that cannot be used is refused."""
    files = sorted((file for file in files_in(folder) if not _repeats_another(file)), key=_in_counting_order)
    tests = dict.fromkeys(file.parent for file in files if re.fullmatch(r"input_\d+\.pb", file.name))
    files = [f for f in files if not (tests and re.fullmatch(r"(in|out)put_\d+\.pb|.*\.onnx", f.name))]
    for file in (file for file in files if inputs[1:] and file.suffix.lower() not in (*_ONE_ARRAY, ".npz", ".json")):
        raise UsageError(f"{file.name} is no .npz, .npy, .bin, .pb or .json file. Leave it out.")
    samples = [*tests, *(file for file in files if file.suffix.lower() not in _ONE_ARRAY or not inputs[1:])]
    named = []
    for file in (file for file in files if file not in samples):
        stems = file.stem, re.sub(r"^\d+_", "", file.stem)
        fitting = [n for k, n in enumerate(inputs) if n == file.stem or raw_file_name(k, n) == file.name]
        fitting = fitting or [n for n in inputs if re.sub(r"[^\w-]", "_", n) in stems]
        if len(fitting) != 1:
            raise UsageError(
                f"{file.name} does not say which input it is for. Name it after one of {listing(inputs)}, "
                "or choose it under “A file for each input”."
            )
        if twice := next((sample for sample in samples if _may_hold(sample, fitting[0])), None):
            raise UsageError(f"Both {twice.name} and {file.name} give the input {fitting[0]!r}. Leave one of them out.")
        if fitting[0] not in replaced:
            named.append(f"{fitting[0]}={file}")
    return [*map(str, samples), *named]


def _repeats_another(file: Path) -> bool:
    """The zip for a device holds each input as raw bytes, and again in inputs.npz."""
    return file.parent.name == "inputs" and file.suffix == ".bin" and (file.parent.parent / "inputs.npz").exists()


def _in_counting_order(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(file))


def _may_hold(sample: Path, name: str) -> bool:
    if sample.is_dir() or not zipfile.is_zipfile(sample):
        return sample.is_dir() or sample.suffix.lower() == ".json"
    return any(member == name for member, _ in npz_members(sample))


def inputs_beside_a_model(folder: Path) -> list[Path]:
    """The files that may hold inputs, or else weights."""

    def may_hold_inputs(file: Path) -> bool:
        if file.suffix.lower() == ".json":
            with file.open("rb") as text:
                return bool(re.match(rb'\s*\[\s*{[^{]*{\s*"(array|polygraphy_class)"', text.read(1024)))
        is_raw = file.suffix.lower() in (".bin", ".raw") and not by_content(file)
        return is_raw or file.suffix.lower() in (".npz", ".npy") or bool(re.fullmatch(r"input_\d+\.pb", file.name))

    return list(filter(may_hold_inputs, files_in(folder)))


def model_in(folder: Path) -> Path:
    files = files_in(folder)
    models = files if len(files) == 1 else [file for file in files if file.suffix.lower() in MODEL_SUFFIXES]
    if len(models) != 1:
        raise UsageError(
            f"The upload holds {len(models)} .onnx or .onnxtxt files, among {listing(file.name for file in files)}. "
            "Give one model, with its weight files."
        )
    require_no_python(models[0])
    return models[0]


def require_no_python(model: Path) -> None:
    """Refuse a name that a job would take for a PyTorch module, and run."""
    if is_pytorch(model):
        raise UsageError(
            f"{model.name} names Python, which the page never runs. Upload an .onnx file with a plain name, "
            "or check a PyTorch module in a terminal with `bisect-nn FILE.py:FUNCTION`."
        )
