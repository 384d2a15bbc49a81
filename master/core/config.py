"""The master's settings that the core acts on."""

from msgspec import Struct

from gpuyard.model import keys
from gpuyard.model.errors import BadInput
from gpuyard.model.settings import Settings


class SparkPlacement(Struct, frozen=True):
    spread: bool
    policy: str


class Config(Struct, frozen=True, kw_only=True):
    spark: SparkPlacement | None  # None: gpuyard's own placement
    spread_drivers: bool | None
    default_max_millicores: int | None
    max_drivers: int | None
    max_executor_retries: int
    worker_timeout_s: float
    dead_persistence_s: float
    lease_s: float
    return_grace_s: float
    millicores_per_gpu: int
    memory_mib_per_gpu: int

    @classmethod
    def of(cls, settings: Settings) -> "Config":
        spread = settings[keys.SPREAD_OUT_APPS]
        if spread is None:
            spread = settings[keys.SPREAD_OUT]
        policy = settings[keys.SELECTION_POLICY]
        spark = None
        if spread is not None or policy:
            spark = SparkPlacement(spread is not False, policy or keys.POLICIES[0])
        spread_drivers = settings[keys.SPREAD_OUT_DRIVERS]
        timeout_s, lease_s = settings[keys.WORKER_TIMEOUT], settings[keys.LEASE]
        if lease_s < timeout_s:
            if keys.LEASE in settings:
                raise BadInput(
                    f"{keys.LEASE.name} ({lease_s:g} s) would run out between heartbeats; "
                    f"make it at least {keys.WORKER_TIMEOUT.name} ({timeout_s:g} s)"
                )
            lease_s = timeout_s
        return cls(
            spark=spark,
            spread_drivers=True if spark and spread_drivers is None else spread_drivers,
            default_max_millicores=settings[keys.DEFAULT_CORES],
            max_drivers=settings[keys.MAX_DRIVERS],
            max_executor_retries=settings[keys.MAX_EXECUTOR_RETRIES],
            worker_timeout_s=timeout_s,
            dead_persistence_s=(settings[keys.DEAD_PERSISTENCE] + 1) * timeout_s,
            lease_s=lease_s,
            return_grace_s=settings[keys.RETURN_GRACE],
            millicores_per_gpu=settings[keys.CORES_PER_GPU],
            memory_mib_per_gpu=settings[keys.MEMORY_PER_GPU],
        )
