"""Averaging the ranks' gradients, in buckets that travel while the backward pass goes on."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial

import numpy as np

from caffelite.engine import Action, Array, Blob, Graph, Traced, concatenate
from caffelite.engine.memory import Memory
from caffelite.net.parameters import Parameter
from caffelite.pool import Pool
from caffelite.solvers.ranks import Ranks

BUCKET = 1 << 18
"""The floats that fill a bucket: a millisecond on a 10 Gbit/s link, which outlasts the latency of a reduction."""


class Averaging:
    def __init__(self, parameters: Iterable[Parameter], ranks: Ranks) -> None:
        learned = [parameter for parameter in parameters if parameter.spec.lr_mult]
        self._buckets = {Blob(sum(p.blob.count for p in members)): members for members in _buckets(reversed(learned))}
        for bucket, members in self._buckets.items():
            bucket.data_storage.promote(members[0].blob.data_storage.dtype)
        self._ranks = ranks
        self._courier = Pool(1, "caffelite-reduce")  # MPI moves data only while a thread is inside it
        self._sent: list[tuple[Blob, Future[Array]]] = []
        self.begin()

    @property
    def actions(self) -> list[Action]:
        """They follow a backward pass, and leave the means in the diffs."""
        return [Traced("send", "", self._send, self._sent.clear), self._wait, Traced("receive", "", self._receive)]

    def begin(self) -> None:
        self._due = deque(self._buckets)

    def abandon(self) -> None:
        """Send zeros for the buckets that have not left since `begin`, since the other ranks count on them."""
        self._courier.submit(int).result()  # which comes after all that was posted
        for bucket in list(self._due):
            self._sum(np.zeros(bucket.count, bucket.data_storage.dtype.typestr))

    def _wait(self) -> None:
        for bucket, mean in self._sent:
            bucket.adopt(mean.result())

    def _send(self, graph: Graph) -> None:
        for bucket, members in self._buckets.items():
            blobs = [parameter.blob for parameter in members]
            shares = [graph.read_diff(blob).reshape(blob.count) * (1 / self._ranks.count) for blob in blobs]
            graph.deliver(concatenate(shares, 0), partial(self._post, bucket))

    def _post(self, bucket: Blob, share: Array) -> None:
        self._sent.append((bucket, self._courier.submit(self._sum, share)))

    def _sum(self, share: Array) -> Array:
        total = np.asarray(Memory.empty(share.nbytes)).view(share.dtype)
        self._ranks.sum(share, total)
        self._due.popleft()
        return total

    def _receive(self, graph: Graph) -> None:
        for bucket, members in self._buckets.items():
            means, start = graph.read(bucket), 0
            for blob in (parameter.blob for parameter in members):
                graph.write_diff(blob, means[start : start + blob.count].reshape(*blob.shape))
                start += blob.count


def _buckets(parameters: Iterable[Parameter]) -> Iterator[list[Parameter]]:
    bucket: list[Parameter] = []
    for parameter in parameters:
        bucket.append(parameter)
        if sum(member.blob.count for member in bucket) >= BUCKET:
            yield bucket
            bucket = []
    if bucket:
        yield bucket
