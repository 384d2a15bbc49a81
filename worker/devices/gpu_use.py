"""Works out what one container uses of its GPUs, from one sample of the cards."""

from gpuyard.model.devices import GPU, Reading
from gpuyard.model.states import Allocation, MeasuredUse
from gpuyard.model.units import WHOLE


def sample(container_id: str, allocation: Allocation, readings: dict[str, Reading]) -> MeasuredUse:
    """Utilisation is known only for a whole card, so it is not counted for a shared one."""
    total = MeasuredUse()
    for hold in allocation.holds:
        if hold.resource == GPU and (reading := readings.get(hold.address)):
            own = [p.memory_mib for p in reading.processes if p.container == container_id]
            memory_mib = None if None in own else sum(filter(None, own))
            if reading.memory_used_mib is None and not own:
                memory_mib = None
            elif hold.share == WHOLE and not memory_mib:
                memory_mib = reading.memory_used_mib
            counts = hold.share == WHOLE and reading.utilization is not None
            total += MeasuredUse(
                None, None, memory_mib, int(counts), counts * (reading.utilization or 0)
            )
    return total
