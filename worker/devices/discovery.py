"""Reads the devices that a resources file or a discovery script declares, in Spark's formats.

Anything doubtful is an error. A worker that offers a missing GPU, or silently offers none, does
more harm than a worker that refuses to start.
"""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import orjson
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuyard import discovery_scripts
from gpuyard.model import keys
from gpuyard.model.devices import GPU, Device, Devices
from gpuyard.model.errors import GpuyardError
from gpuyard.model.json import from_json, to_json
from gpuyard.model.keys import Key
from gpuyard.model.settings import Settings, read_text

from .probe import run_bounded

MAX_ADDRESSES = 4096
BUNDLED = ("nvidia", "amd", "intel", "neuron", "simulated")


class Source(NamedTuple):
    name: str
    file: Key[str | None]
    script: Key[str | None]
    vendor: Key[str | None]


WORKER = Source("spark.worker", keys.WORKER_RESOURCES_FILE, keys.WORKER_SCRIPT, keys.WORKER_VENDOR)
DRIVER = Source("spark.driver", keys.DRIVER_RESOURCES_FILE, keys.DRIVER_SCRIPT, keys.DRIVER_VENDOR)


class _Listing(Struct, kw_only=True):
    addresses: Annotated[list[str | int], Meta(max_length=MAX_ADDRESSES)] = []
    devices: list[Device] = []  # Details of each address. Only gpuyard reads this field.


class _ScriptOutput(_Listing, kw_only=True):
    name: str


class _ResourceId(Struct, rename="camel"):
    component_name: str
    resource_name: Annotated[str, Meta(pattern=r"^\s*[A-Za-z0-9_][A-Za-z0-9_-]{0,63}\s*\Z")]


class _FileEntry(_Listing, kw_only=True):
    id: _ResourceId


_PARSE_ERRORS = (ValueError, RecursionError)  # These cover the errors of msgspec and orjson.


def declared(settings: Settings, source: Source, skip: set[str]) -> Devices:
    """Returns the declared devices. For each resource, the file takes priority over the script."""
    found: Devices = {}
    if path := settings[source.file]:
        found = _read_file(path, source.name)
    for resource, script in settings.by_name(source.script).items():
        if script and resource not in found and resource not in skip:
            found[resource] = _run_script(script, resource, settings[keys.DISCOVERY_TIMEOUT])
    for resource, domain in settings.by_name(source.vendor).items():
        if domain and resource in found:  # Spark's form is "amd.com"
            vendor = domain.lower().partition(".")[0]
            found[resource] = tuple(replace(d, vendor=d.vendor or vendor) for d in found[resource])
    return {resource: devices for resource, devices in found.items() if resource not in skip}


def simulated(count: int) -> tuple[Device, ...]:
    gpu = Device("0", model="Simulated GPU", simulated=True)
    return tuple(replace(gpu, address=str(n), files=(f"/dev/nvidia{n}",)) for n in range(count))


def _devices(listing: _Listing) -> tuple[Device, ...]:
    facts = {device.address: device for device in listing.devices}
    devices: dict[str, Device] = {}
    for address in (str(each).strip() for each in listing.addresses):
        if not address:
            raise ValueError("an address is empty")
        if not address.isprintable() or re.search(r"[,\s]", address) or len(address) > 200:
            raise ValueError(f"{address[:200]!r} is not one address")
        if address in devices:
            raise ValueError(f"the address {address} is listed twice")
        device = facts.get(address, Device(address))
        if re.fullmatch(r"(GPU|MIG)-[0-9a-f-]{36}", address):
            device = replace(device, uuid=address, solo=address.startswith("MIG"))
        if device.simulated and not device.files:
            device = replace(device, files=(f"/dev/nvidia{address}",))
        if device.uuid is not None and not re.fullmatch(r"[!-~]{1,64}", device.uuid):
            raise ValueError(f"{device.uuid[:200]!r} is not a UUID")
        devices[address] = device
    return tuple(devices.values())


def _read_file(path: str, component: str) -> Devices:
    found: Devices = {}
    text = read_text(os.path.expanduser(path), "the resources file")
    try:
        for entry in from_json(text, list[_FileEntry]):
            if entry.id.component_name.strip().lower() == component:
                if (resource := entry.id.resource_name.strip().lower()) in found:
                    raise ValueError(f"it has two entries for {resource}")
                found[resource] = _devices(entry)
        if not found:
            raise ValueError(f"it has no entry whose componentName is {component}")
    except _PARSE_ERRORS as error:
        example = {"id": {"componentName": component, "resourceName": GPU}, "addresses": ["0"]}
        fix = f"It should look like {to_json([example]).decode()}"
        raise GpuyardError(f"the resources file {path} is not usable: {error}. {fix}") from None
    return found


def _run_script(script: str, resource: str, timeout_s: float) -> tuple[Device, ...]:
    if script.lower() in BUNDLED:
        path = Path(discovery_scripts.__file__).with_name(f"{script.lower()}.py")
        argv = [sys.executable, "-I", str(path)]
    else:
        argv = [os.path.abspath(os.path.expanduser(script))]
    who = f"the {resource} discovery script {script}"
    try:
        result = run_bounded(argv, timeout_s)
    except PermissionError:
        raise GpuyardError(f"{who} is not executable; run chmod +x on it") from None
    except OSError as error:
        if os.path.exists(argv[0]):
            fix = "its first line must be #! and an installed interpreter, and not end in CRLF"
        else:
            fix = f"give a path, or one of {', '.join(BUNDLED)}"
        raise GpuyardError(f"{who} cannot be run ({error.strerror}); {fix}") from None

    printed = (("stdout", result.stdout.strip()), ("stderr", result.stderr.strip()))
    output = ", ".join(f"{name}: {text[:500]!r}" for name, text in printed if text) or "no output"
    if result.exit_code is None:
        limit = f"did not end within {timeout_s:g} s ({keys.DISCOVERY_TIMEOUT.name})"
        what = "printed more than 1 MiB" if result.flooded else limit
        raise GpuyardError(f"{who} {what}, and was killed with no exit code; {output}")
    ran = f"exit code {result.exit_code}; {output}"
    if result.exit_code:
        raise GpuyardError(f"{who} failed: {ran}")
    try:
        listing = _parse_output(result.stdout)
        if listing.name.strip().lower() != resource:
            raise ValueError(f"it names the resource {listing.name!r}")
        return _devices(listing)
    except _PARSE_ERRORS as error:
        not_json = isinstance(error, orjson.JSONDecodeError)
        why = "its output does not start with JSON" if not_json else error
        example = f'{{"name": "{resource}", "addresses": ["0", "1"]}}'
        message = f"{who} is not usable: {why}; {ran}. It should print {example}"
        raise GpuyardError(message) from None


def _parse_output(text: str) -> _ScriptOutput:
    """Like Spark, this ignores whatever follows the JSON."""
    # Python's json module writes a byte that is not UTF-8 as an escape that orjson refuses.
    text = re.sub(r"(?i)(?<!\\ud[89ab]..)(?<!\\)\\udc[89a-f].", "\ufffd", text.lstrip())
    try:
        return from_json(text, _ScriptOutput)
    except orjson.JSONDecodeError as error:
        return from_json(text[: error.pos], _ScriptOutput)


def visible(gpus: tuple[Device, ...], names: dict[str, list[str]] | None) -> tuple[Device, ...]:
    """Applies this process's own CUDA_VISIBLE_DEVICES, as CUDA would.

    The list ends at its first bad entry, the first entry decides between indices and UUIDs, and a
    repeat leaves nothing. `names` lists every card that NVML knows. Without it, an entry that
    matches nothing may be a real card that the user did not declare, and does not end the list.
    """
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    nvidia = all(
        not d.simulated and d.vendor in (None, "nvidia") and (d.uuid or d.address.isdecimal())
        for d in gpus
    )
    if text is None or not nvidia:
        return gpus
    known = {name: [d] for d in gpus for name in (d.address, d.uuid) if name}
    for name, uuids in (names or {}).items():
        known[name] = [d for d in gpus if d.uuid in uuids]
    entries = [entry.strip() for entry in text.split(",")]
    by_uuid = entries[0].startswith(("GPU-", "MIG-"))
    chosen: list[Device] = []
    for entry in entries:
        if by_uuid and entry.startswith(("GPU-", "MIG-")):
            matches = [name for name in known if name.startswith(entry)]
        elif not by_uuid and (number := re.match(r"\+?([0-9]{1,9})", entry)):
            matches = [name for name in known if name == str(int(number[1]))]
        else:
            break
        if len(matches) > 1 or (names and not matches):
            break
        for device in known[matches[0]] if matches else ():
            if device in chosen:
                return ()
            chosen.append(device)
    return tuple(device for device in gpus if device in chosen)
