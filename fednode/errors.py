"""Every error that fednode raises. Scripts match `code`, so the wording may improve."""

from __future__ import annotations

from typing import ClassVar


class FednodeError(Exception):
    """The base of every error. `retryable` means that the same request may succeed later."""

    code: ClassVar[str] = "error"
    retryable: ClassVar[bool] = False
    remedy: str = "Fix the cause that the message names, and try again."
    # Which case of `code` it is, where a program must tell them apart.
    cause: str = ""
    # Which proposal of a batch is at fault, counted from 1.
    item: int = 0
    # How many characters `in_proposal` put in front of the message.
    item_lead: int = 0

    def __init__(self, message: str, *, remedy: str | None = None, cause: str = "") -> None:
        super().__init__(message)
        if cause:
            self.cause = cause
        if remedy is not None:
            self.remedy = remedy

    def render(self) -> str:
        return f"error[{self.code}]: {self}\n  try: {self.remedy}"

    def at(self, place: str) -> FednodeError:
        """The same error, with the file, line or item that caused it in front."""
        placed = type(self)(f"{place}: {self}", remedy=self.remedy)
        placed.cause = self.cause
        return placed

    def in_proposal(self, number: int) -> FednodeError:
        placed = self.at(f"proposal {number}")
        placed.item, placed.item_lead = number, len(str(placed)) - len(str(self))
        return placed

    def out_of_batch(self) -> FednodeError:
        """Undoes `in_proposal`, for a caller with a better name for the place."""
        return type(self)(str(self)[self.item_lead :], remedy=self.remedy, cause=self.cause)


def error_class(code: str) -> type[FednodeError]:
    """The class behind a code that crossed the network, or the base for a newer peer's code."""
    pending = [FednodeError]
    while pending:
        candidate = pending.pop()
        if candidate.code == code:
            return candidate
        pending.extend(candidate.__subclasses__())
    return FednodeError


class InvalidInput(FednodeError):
    code = "invalid-input"
    remedy = "Correct the value that the message names. Nothing was stored."


class LimitExceeded(InvalidInput):
    code = "limit-exceeded"
    remedy = (
        "Make the input smaller, or split it. docs/reference/limits.md lists the limits. Nothing "
        "was stored."
    )


class UnencodableField(InvalidInput):
    code = "unencodable-field"
    remedy = (
        "Convert the value to bytes or JSON: None, bool, int, float, str, list, or a dict with "
        "str keys."
    )


class BadFile(FednodeError):
    code = "bad-file"
    remedy = "Check the path, and that it is the right kind of file."


class BadPolicy(FednodeError):
    code = "bad-policy"
    remedy = "Fix that part of the policy. The current policy stays in force."


class Malformed(FednodeError):
    code = "malformed"
    remedy = "The data is truncated or corrupt. Ask its owner for a fresh copy."


class NewerFormat(FednodeError):
    code = "newer-format"
    remedy = "A newer fednode wrote this. Upgrade fednode to read it."


class BadSignature(FednodeError):
    code = "bad-signature"
    remedy = "The text changed after it was signed. Ask its owner for a fresh copy."


class BadProof(FednodeError):
    code = "bad-proof"
    remedy = (
        "This may be tampering. Keep what you received, and tell the partition's owner and its "
        "witnesses."
    )


class Untrusted(FednodeError):
    code = "untrusted"
    remedy = (
        "Check with the federation's members that you have the right manifest (federation.txt)."
    )


class BadManifest(FednodeError):
    code = "bad-manifest"
    remedy = (
        "Draft the manifest with `fednode federation create`, and have each member sign that file."
    )


class NotOwned(FednodeError):
    code = "lineage-not-owned"
    remedy = (
        "Use a lineage that starts with this peer's prefix, or send the step to the peer that "
        "owns it."
    )


class NotFound(FednodeError):
    code = "not-found"
    remedy = "Check the ref or the lineage, and that you are asking the peer that owns it."


class UnresolvedParent(FednodeError):
    code = "unresolved-parent"
    remedy = (
        "Check the ref. If the parent is in another partition, its owner must name yours in "
        "`share_with`."
    )


class KeyConflict(FednodeError):
    code = "key-conflict"
    remedy = (
        "This idempotency key was used for other content. Resend that content, or use a new key."
    )


class AlreadyRecorded(FednodeError):
    code = "already-recorded"
    remedy = "This can be recorded only once. Read the existing node, which the message names."


class Lapsed(FednodeError):
    # Its causes. Nothing undoes the first, and the second stops every claim until a policy is set.
    FOR_GOOD, POLICY_REVOKED = "for-good", "policy-revoked"

    code = "lapsed"
    remedy = "Set a policy again, or give up on the step with `fednode resolve REF --failed`."


class NotApproved(FednodeError):
    code = "not-approved"
    remedy = "Ask an approver to run `fednode approve REF`, then retry the step."


class ApprovalOutdated(NotApproved):
    code = "approval-outdated"
    remedy = "Resend the step with a new idempotency key, so that it is judged with the new label."


class StillWaiting(FednodeError):
    code = "still-waiting"
    retryable = True
    remedy = "Wait again, or have an approver run `fednode approve REF` or `fednode deny REF`."


class RunEnded(FednodeError):
    code = "run-ended"
    remedy = "Repeat the step in a new run."


class NotAnchored(FednodeError):
    code = "not-anchored"
    retryable = True
    remedy = "Wait for the owner's next anchor, or ask them to run `fednode anchor create`."


class Unreachable(FednodeError):
    code = "unreachable"
    retryable = True
    remedy = "Check that the peer is running and that its address is right, then retry."


class Overloaded(FednodeError):
    code = "overloaded"
    retryable = True
    remedy = "Wait a moment, then retry with the same key."


class Draining(Unreachable):
    code = "draining"
    remedy = (
        "The peer is shutting down. Retry once it has restarted, or its standby has taken over."
    )


class UnpinnedCertificate(FednodeError):
    code = "unpinned-certificate"
    remedy = (
        "Check that both peers have joined the same manifest. If you use a token or a grant, get "
        "a new one."
    )


class ExpiredCertificate(UnpinnedCertificate):
    code = "expired-certificate"
    remedy = (
        "Its operator must stop that peer and replace the certificate: see "
        "docs/how-to/operate/keys.md."
    )


class Unauthenticated(FednodeError):
    code = "unauthenticated"
    remedy = (
        "Use a file that this peer made, with `fednode token create` or `fednode grant create`."
    )


class Forbidden(FednodeError):
    code = "forbidden"
    remedy = "Use a token whose scope, actor and lineage allow this request."


class NotAPeer(FednodeError):
    code = "not-a-peer"
    remedy = "Give the peer's directory with -C, or create a peer with `fednode init`."


class DirectoryBusy(FednodeError):
    code = "directory-busy"
    remedy = "Stop that process. To share a peer, run `fednode serve` and use `fednode.connect`."


class PortBusy(FednodeError):
    code = "port-busy"
    remedy = "Stop the program that uses the port, or change the address in fednode.toml."


class StorageFailure(FednodeError):
    code = "storage-failure"
    remedy = "Check the disk's free space and health, then retry with the same key."


class DatabaseAway(StorageFailure):
    code = "database-away"
    retryable = True
    remedy = "Check that the database is running and reachable, then retry with the same key."


class StoreBusy(FednodeError):
    code = "store-busy"
    remedy = (
        "Connect to the active peer with --token, or wait to take over with `fednode serve "
        "--standby`."
    )


class Fenced(Unreachable):
    code = "fenced"
    remedy = "Retry at the peer that took over. Restart this one with --standby."


class ObjectsAway(Unreachable):
    code = "objects-away"
    remedy = "Check `[storage]` in fednode.toml, and that the location is mounted or reachable."


class Closed(FednodeError):
    code = "closed"
    remedy = "Use the peer inside its `with` block, or open it again."


class Inherited(FednodeError):
    code = "inherited"
    remedy = (
        "Run `fednode serve`, use `fednode.connect`, and open each run after the process forks."
    )


class Damaged(FednodeError):
    code = "damaged"
    remedy = "Stop the peer, keep a copy of its directory, and restore the store from a backup."


class Frozen(FednodeError):
    code = "frozen"
    remedy = "Stop every copy of this peer. Then serve the newest, or run `fednode recover`."


class WitnessesAbsent(Unreachable):
    code = "witnesses-absent"
    remedy = (
        "Start one of its witnesses. Only if this is the one, newest copy of the peer's "
        "directory, sign without them: `fednode anchor create --unwitnessed`."
    )


class Unconfirmed(Unreachable):
    code = "unconfirmed"
    remedy = "Ask the peer's operator to run `fednode confirm` in its directory."


class Disputed(FednodeError):
    code = "disputed-log"
    remedy = "Run `fednode status` for the details, and contact that partition's owner."


class AcrossGap(FednodeError):
    code = "across-gap"
    remedy = (
        "The log may lack steps of this run. Find out what it did, then have an operator run "
        "`fednode release LINEAGE`."
    )


class RetiredKey(Untrusted):
    code = "retired-key"
    remedy = "Ask the partition's owner for a new bundle or anchor, signed with its current key."


class NoAnswer(Unreachable):
    """The transport failed, so whether the request was carried out is unknown."""


class CutOff(NoAnswer):
    remedy = "Retry. A busy peer drops a request if the client reads or sends too slowly."


class ReplicasAway(NoAnswer):
    code = "replicas-away"
    remedy = "Retry once enough replicas are back. `fednode status` says which are not."


class NotWithReplicas(FednodeError):
    code = "not-with-replicas"
    remedy = "docs/how-to/operate/replicas.md says what to do instead."


class InDoubt(FednodeError):
    """A step was admitted earlier, and has no outcome."""

    code = "in-doubt"
    remedy = "Find out whether the step took effect, and record that with `fednode resolve`."


class StepFailed(FednodeError):
    """A resumed step's recorded failure."""

    code = "step-failed"
    remedy = (
        "This is the failure that was recorded earlier. Handle it as you did then, or retry with "
        "a new idempotency key."
    )
    error = ""
    error_type = ""

    def __str__(self) -> str:
        return self.error


class NotResumable(FednodeError):
    code = "not-resumable"
    remedy = (
        "Start a new run, with a new lineage. A step can be resumed only if its result is JSON or "
        "bytes."
    )


class Erased(NotResumable):
    code = "erased"
    remedy = "An erased value cannot be restored. Start a new run, with a new lineage."


class MissingExtra(FednodeError):
    code = "missing-extra"
    remedy = "Install the extra (the optional dependency) that the message names."


class Unlinked(FednodeError):
    code = "unlinked"
    remedy = (
        "Record a delegation first, and send its ref with the call. The receiver must return the "
        "ref of its reply."
    )


class PayloadMismatch(FednodeError):
    code = "payload-mismatch"
    remedy = (
        "Send exactly the name and fields that were recorded, and find out what changed them in "
        "transit."
    )


class NoRun(FednodeError):
    code = "no-run"
    remedy = (
        "Call it inside `with peer.run(...)`. For a new thread, wrap the function in "
        "`fednode.carry(function)`."
    )


class Ungovernable(FednodeError):
    code = "ungovernable"
    remedy = (
        "fednode cannot check this before it runs. Remove it from the agent, or replace it with "
        "something that fednode can check."
    )
