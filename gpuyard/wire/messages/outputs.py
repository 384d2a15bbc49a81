"""The requests that carry output folders to the master and back; see gpuyard/model/outputs.py."""

from typing import Annotated

from msgspec import Meta, Struct

from ...model.outputs import BLOCK_BYTES, Hash, Part, PartId, Snapshot
from ...model.spec import Count
from ...model.states import ContainerId
from ..codec import Message
from .limits import Reason


class Writer(Struct, frozen=True):
    """The container whose folder a worker uploads. The tag proves that it ran on that worker."""

    container: ContainerId
    tag: int
    temporary: bool = False


class BeginUpload(Message, frozen=True):
    writer: Writer
    file_bytes: Count  # This lets the master refuse at once what is too large for the quota.


class PutBlock(Message, frozen=True):
    writer: Writer
    block: Hash
    data: Annotated[bytes, Meta(max_length=BLOCK_BYTES)]


class CommitUpload(Message, frozen=True):
    writer: Writer
    snapshot: Snapshot
    final: bool
    problem: Reason | None = None
    being_written: Annotated[tuple[Reason, ...], Meta(max_length=10)] = ()


class ListOutputs(Message, frozen=True):
    app: Count
    index: Count | None = None
    after: PartId | None = None


class GetIndex(Message, frozen=True):
    part: PartId


class GetBlock(Message, frozen=True):
    part: PartId
    block: Hash


class DiscardOutputs(Message, frozen=True):
    app: Count
    index: Count | None = None
    only_temporary: bool = False


class StoredBlocks(Message, frozen=True):
    blocks: dict[bytes, int]  # Each has its size.


class Outputs(Message, frozen=True):
    parts: list[Part]


class CurrentIndex(Message, frozen=True):
    blocks: tuple[bytes, ...]


class Busy(Message, frozen=True):
    """Too many blocks are waiting for the master's store. The caller tries again shortly."""


BUSY_PAUSE_S = 0.2

UploadRequest = BeginUpload | PutBlock | CommitUpload
OutputRequest = UploadRequest | ListOutputs | GetIndex | GetBlock | DiscardOutputs
OutputReply = StoredBlocks | Outputs | CurrentIndex | Busy
