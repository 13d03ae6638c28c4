"""Applies a MetaSchedule database to a Relax module."""

from pathlib import Path
from typing import Any

from bisect_nn.errors import UsageError

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
MOST_NAMED_KERNELS = 6


def require_database(path: Path) -> None:
    if (path / WORKLOADS).is_file() and (path / RECORDS).is_file():
        return
    if any(map(_is_relay_log, sorted(path.iterdir())[:50] if path.is_dir() else [path])):
        raise UsageError(
            f"{path} holds an AutoTVM or auto-scheduler log. Its records are for Relay, which today's TVM no longer "
            "has, so nothing can apply them. Tune again with MetaSchedule and give its work folder."
        )
    raise UsageError(f"{path} is not a MetaSchedule database. Give the folder that holds {WORKLOADS} and {RECORDS}.")


def _is_relay_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return b'{"input":' in start or b'{"i":' in start


def apply_records(module: Any, target: Any, folder: Any) -> Any:
    """Records match whole fused kernels, so fuse as the tuner did."""
    import tvm
    from tvm.relax import pipeline, transform

    with target:
        fusing = pipeline.library_dispatch_passes(target) + pipeline.legalize_passes(target)
        return tvm.transform.Sequential([*fusing, transform.MetaScheduleApplyDatabase(folder)])(module)


def describe(module: Any) -> str:
    """TVM says nothing when no record applies, so count the kernels that took one."""
    import tvm

    kernels = {var.name_hint: f for var, f in module.functions_items() if not isinstance(f, tvm.relax.Function)}
    tuned = [name for name, f in kernels.items() if any(str(key).endswith("is_scheduled") for key in f.attrs.keys())]  # noqa: SIM118
    if not tuned:
        return f"0 of {len(kernels)} kernels were tuned: no record matches a fused kernel at these shapes."
    names = ", ".join(tuned[:MOST_NAMED_KERNELS]) + ", ..." * (len(tuned) > MOST_NAMED_KERNELS)
    return f"{len(tuned)} of {len(kernels)} kernels were tuned: {names}."
