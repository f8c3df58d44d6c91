"""Stands where a connection to one peer would, so that the rest of the SDK is the same."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from typing import TypeVar

import msgspec
from google.protobuf.message import Message

from fednode.errors import NotWithReplicas
from fednode.replication import handling
from fednode.replication.client.quorum import Quorum
from fednode.replication.packets import SignedPacket, key_of_token, new_secret, public_text
from fednode.rpc.api_values import REPLICA
from fednode.rpc.credentials import AccessToken, Credential
from fednode.rpc.long_waits import LONGEST_WAIT_SECONDS
from fednode.rpc.methods import method_for
from fednode.v1 import api_pb2 as api

M = TypeVar("M", bound=Message)


class QuorumConnection:
    def __init__(self, credential: Credential) -> None:
        self.secret = credential.secret
        self.quorum = Quorum(credential)

    def for_token(self, secret: str) -> QuorumConnection:
        other = copy(self)
        other.secret, other.quorum = secret, self.quorum.for_token(secret)
        return other

    def call(self, request: Message, reply: type[M], seconds: float | None = None) -> M:
        (page,) = self._pages(request, seconds)
        return reply.FromString(page)

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        for page in self._pages(request, None):
            yield reply.FromString(page)

    def close(self) -> None:
        self.quorum.close()

    def _pages(self, request: Message, seconds: float | None) -> Iterator[bytes]:
        quorum, method, data = self.quorum, method_for(request).name, request.SerializeToString()
        if isinstance(request, api.CreateTokenRequest):
            return self._new_token(method, data)
        if isinstance(request, api.WaitRequest) and request.milliseconds:
            waited = min(request.milliseconds / 1000, LONGEST_WAIT_SECONDS)
            quorum.watch(quorum.sign(method, data), waited)
        if method in handling.ERASURES:
            return self._erase(request, quorum.sign(method, data), seconds)
        if method in handling.WRITES:
            return quorum.write(quorum.sign(method, data), seconds)
        if method in handling.READS:
            return quorum.read(method, data, seconds)
        if method in handling.OWN_WORDS:
            # It loads the verifier, which no step needs.
            from fednode.replication.client.own_words.rules import own_word

            return own_word(quorum, request)
        why = handling.REFUSED.get(method, "they do not know this call")
        raise NotWithReplicas(f"the replicas of {quorum.partition} do not serve {method}: {why}")

    def _erase(
        self, request: Message, packet: SignedPacket, seconds: float | None
    ) -> Iterator[bytes]:
        """A replica answers only once this erasure, and every earlier one, has left its files."""
        pages, unconfirmed = self.quorum.write_to_all(packet, seconds)
        names = [f"{self.quorum.partition}:{name}" for name in unconfirmed]
        places = (api.ErasurePlace(where=REPLICA, partition=name) for name in names)
        more = (
            api.EraseResponse(unconfirmed_replicas=names)
            if isinstance(request, api.EraseRequest)
            else api.EraseFieldsResponse(remaining=places)
        )
        # Messages merge when their bytes are joined.
        yield from (*pages[:-1], pages[-1] + more.SerializeToString())

    def _new_token(self, method: str, data: bytes) -> Iterator[bytes]:
        """Its secret is made here, and no replica ever sees it."""
        secret = new_secret()
        public = public_text(key_of_token(secret).verifier.public)
        for page in self.quorum.write(self.quorum.sign(method, data, public)):
            made = api.CreateTokenResponse.FromString(page)
            token = msgspec.json.decode(made.file, type=AccessToken)
            made.file = msgspec.structs.replace(token, secret=secret).to_bytes()
            yield made.SerializeToString()
