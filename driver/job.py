"""`gpuyard run`'s options, turned into a spec."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from gpuyard.driver import environment
from gpuyard.driver.notices import notify, printable
from gpuyard.model import keys
from gpuyard.model.arrays import parse_array
from gpuyard.model.devices import GPU, VISIBILITY_VARIABLES
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.spec import (
    DEFAULT_GRACE_S,
    JOB,
    AppSpec,
    Ask,
    GroupSpec,
    Policy,
    Program,
    Shipped,
    Stopping,
)
from gpuyard.model.states import parse_app_id
from gpuyard.model.units import WHOLE, parse_amount, parse_cores, parse_duration, parse_size

if TYPE_CHECKING:
    from gpuyard.driver.shipping import Parcel

Path = str | os.PathLike[str]
Amount = int | float | str
Argument = str | bytes | int | float | os.PathLike[str]
Ship = Callable[[Sequence["Parcel"]], tuple[Shipped, ...]]


class JobOptions(TypedDict, total=False):
    """The flags of `gpuyard run`, under the same names."""

    gpus: Amount | None
    gpu_memory: int | str | None
    min_gpu_memory: int | str | None
    gpu_model: str | None
    resources: Mapping[str, Amount] | None
    on: Mapping[str, str] | None
    cores: Amount | None
    memory: int | str | None
    nodes: int | None
    array: str | None
    after: Sequence[int | str] | int | None
    time: float | str | None
    retries: int
    queue: str
    priority: int
    preemptible: bool
    name: str | None
    env: Mapping[str, object] | None
    clean_env: bool
    cwd: Path | None
    files: Sequence[Path]
    archives: Sequence[Path]
    upload: bool
    raw: bool
    grace: float | str
    signal: str
    signal_target: str
    wait_for_workers: bool


def job_spec(command: Sequence[Argument], options: JobOptions, ship: Ship) -> AppSpec:
    """Everything is checked before any file is sent."""
    if unknown := options.keys() - JobOptions.__optional_keys__:
        raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
    if any(
        isinstance(each, str | bytes)
        for each in (command, options.get("files"), options.get("archives"))
    ):
        raise BadInput('command, files and archives are lists, as in ["python", "train.py"]')
    ask, nodes = _ask(options), options.get("nodes")
    indices, at_once = (
        (None, None) if (array := options.get("array")) is None else parse_array(str(array))
    )
    if indices and nodes is not None:
        raise BadInput("an array's elements run on one node each; drop --nodes or --array")
    before = options.get("after") or ()
    after = tuple(map(parse_app_id, [before] if isinstance(before, int | str) else before))
    limit = options.get("time")
    limit_s = None if limit is None else keys.TIME_LIMIT.parse(str(limit))
    how = stopping(
        options.get("grace", DEFAULT_GRACE_S),
        options.get("signal", "TERM"),
        options.get("signal_target", "all"),
    )

    program = _program(command, options, ship)
    unstated: Any = frozenset(name for name in ("cores", "memory") if options.get(name) is None)
    job = GroupSpec(
        JOB,
        ask,
        program,
        Policy.EACH if indices else Policy.DECIDE,
        count=at_once if indices else 1 if nodes is None else nodes,
        unstated=unstated,
        retries=options.get("retries", 0),
        gang=nodes is not None,
        array=indices,
    )
    return AppSpec(
        printable(options.get("name") or _name_of(program.argv)),
        (job,),
        options.get("queue", "default"),
        wait_for_workers=options.get("wait_for_workers", False),
        stopping=how,
        priority=options.get("priority", 0),
        preemptible=options.get("preemptible", False),
        time_limit_s=limit_s,
        after=after,
    )


def stopping(grace: float | str, signal: str, target: str) -> Stopping:
    chosen: Any = keys.KILL_SIGNAL.parse(signal), keys.KILL_TARGET.parse(target)
    return Stopping(parse_duration(grace), *chosen)


def gpu_models(text: str | None) -> tuple[str, ...]:
    return tuple(sorted({name.strip().lower() for name in (text or "").split("|")} - {""}))


def _ask(options: JobOptions) -> Ask:
    amounts = {
        k.strip().lower(): parse_amount(v) for k, v in (options.get("resources") or {}).items()
    }
    if (gpus := options.get("gpus")) is not None:
        if GPU in amounts:
            raise BadInput("--gpus and --resource gpu=N say the same thing; give one")
        amounts[GPU] = parse_amount(gpus)
    part, least = (
        parse_size(options.get("gpu_memory") or 0),
        parse_size(options.get("min_gpu_memory") or 0),
    )
    models = gpu_models(options.get("gpu_model"))
    if (part or least or models) and not amounts.setdefault(GPU, WHOLE):
        raise BadInput("--gpus 0 leaves no card for the other GPU options to describe")
    if part and amounts[GPU] < WHOLE:
        raise BadInput("--gpu-memory and a fraction for --gpus each set the share; give one")
    cores = options.get("cores")
    return Ask(
        0 if cores is None else parse_cores(cores),
        parse_size(options.get("memory") or 0),
        tuple(sorted((name, amount) for name, amount in amounts.items() if amount)),
        part,
        least,
        models,
        tuple(
            sorted((name, str(value).strip()) for name, value in (options.get("on") or {}).items())
        ),
    )


def _program(command: Sequence[Argument], options: JobOptions, ship: Ship) -> Program:
    shipped = tuple[Shipped, ...]()
    upload, stated = options.get("upload", False), options.get("env") or {}
    if overridden := stated.keys() & VISIBILITY_VARIABLES:
        notify(f"warning: ignoring --env {min(overridden)}, which is set to the devices assigned")
    if upload or options.get("files") or options.get("archives"):
        from gpuyard.driver.shipping import parcels

        shipped = ship(
            parcels(
                options.get("files", ()),
                options.get("archives", ()),
                upload=_here() if upload else None,
            )
        )
    folder = None
    if (
        cwd := options.get("cwd")
    ) is not None:  # beside shipped files, a relative path points into them
        folder = os.fsencode(cwd if shipped else os.path.join(_here(), cwd))
    elif not shipped and environment.LIKE_WORKERS:
        folder = os.fsencode(_here())
    argv = tuple(os.fsencode(str(arg) if isinstance(arg, int | float) else arg) for arg in command)
    env = environment.for_job(stated, upload or options.get("clean_env", False))
    try:
        return Program(argv, env, folder, shipped, raw=options.get("raw", False))
    except ValueError as error:
        raise BadInput(str(error)) from None


def _here() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise GpuyardError("the current folder has been deleted; change to another") from None


def _name_of(argv: tuple[bytes, ...]) -> str:
    """`python -u train.py` is better known as train.py."""
    words = [os.path.basename(os.fsdecode(arg)) for arg in argv[:4]]
    scripts = [word for word in words if word.endswith((".py", ".sh")) and " " not in word]
    return printable((scripts or words)[0])[:200]
