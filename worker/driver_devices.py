"""A program that finds a client-mode driver's devices. It reads settings and prints the devices."""

import sys

from gpuyard.driver.client.client_mode import FoundDevices
from gpuyard.model import keys
from gpuyard.model.devices import GPU
from gpuyard.model.errors import GpuyardError
from gpuyard.model.json import from_json, to_json
from gpuyard.model.settings import Settings
from gpuyard.model.text import unpacked

from .devices import discovery
from .devices.probe import NVML_PROGRAM, run_bounded
from .devices.sample import Sample


def find(settings: Settings) -> FoundDevices:
    wanted = settings.amounts(keys.DRIVER_AMOUNT)
    unwanted = settings.by_name(keys.DRIVER_SCRIPT).keys() - wanted.keys()
    devices = discovery.declared(settings, discovery.DRIVER, skip=unwanted)
    chosen, names = frozenset(devices), None
    if GPU in wanted and GPU not in devices:
        # A failed probe is not yet an error, since a worker on this host may supply the devices.
        probed = run_bounded(NVML_PROGRAM, settings[keys.DISCOVERY_TIMEOUT])
        if probed.exit_code == 0:
            sample = from_json(probed.stdout.splitlines()[-1], Sample)
            devices[GPU], names = tuple(sample.devices or ()), sample.names
    if GPU in devices:
        devices[GPU] = discovery.visible(devices[GPU], names)
    return FoundDevices(devices, chosen)


if __name__ == "__main__":
    try:
        found = find(Settings(unpacked(from_json(sys.stdin.buffer.read(), dict[str, str]))))
    except GpuyardError as error:
        found = FoundDevices(error=str(error))
    sys.stdout.buffer.write(to_json(found))
