"""Every error that fednode raises. Scripts match `code`, so the wording may improve."""

from __future__ import annotations

from typing import ClassVar


class FednodeError(Exception):
    """The base of every error. `retryable` means that the same request may succeed later."""

    code: ClassVar[str] = "error"
    retryable: ClassVar[bool] = False
    remedy: str = "Read the message above, correct its cause and try again."
    # Which case of `code` it is, where a program must tell them apart.
    cause: str = ""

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
    remedy = "Split the input; docs/reference/limits.md lists every limit. Nothing was stored."


class UnencodableField(InvalidInput):
    code = "unencodable-field"
    remedy = "Pass bytes, or JSON: None, bool, int, float, str, list, and dict with str keys."


class BadFile(FednodeError):
    code = "bad-file"
    remedy = "Check the path, and that the file is the kind that this command reads."


class BadPolicy(FednodeError):
    code = "bad-policy"
    remedy = "Correct that line of the policy. The current policy stays in force."


class Malformed(FednodeError):
    code = "malformed"
    remedy = "These bytes were cut or altered. Get a fresh copy from their owner."


class NewerFormat(FednodeError):
    code = "newer-format"
    remedy = "Upgrade fednode to a release that knows this version."


class BadSignature(FednodeError):
    code = "bad-signature"
    remedy = "The signed text was altered. Get a fresh copy from its owner."


class BadProof(FednodeError):
    code = "bad-proof"
    remedy = "Keep what was received, and tell the partition's owner and its witnesses."


class Untrusted(FednodeError):
    code = "untrusted"
    remedy = "Confirm with the federation's members that you hold their manifest."


class BadManifest(FednodeError):
    code = "bad-manifest"
    remedy = "Draft it with `fednode federation create`, and have each member sign that file."


class NotOwned(FednodeError):
    code = "lineage-not-owned"
    remedy = "Use a lineage under this peer's prefix, or commit at the peer that owns it."


class NotFound(FednodeError):
    code = "not-found"
    remedy = "Check the ref or the lineage, and that you are asking the peer that owns it."


class UnresolvedParent(FednodeError):
    code = "unresolved-parent"
    remedy = "Check the ref. A foreign parent's owner must name this partition in `share_with`."


class KeyConflict(FednodeError):
    code = "key-conflict"
    remedy = "Send the same content again, or give the new attempt a new key."


class AlreadyRecorded(FednodeError):
    code = "already-recorded"
    remedy = "Read the node that the message names. It can be recorded only once."


class Lapsed(FednodeError):
    # Its causes. Nothing undoes the first, and the second stops every claim until a policy is set.
    FOR_GOOD, POLICY_REVOKED = "for-good", "policy-revoked"

    code = "lapsed"
    remedy = "Set a policy again, or end the step with `fednode resolve REF --failed`."


class NotApproved(FednodeError):
    code = "not-approved"
    remedy = "Have an approver run `fednode approve REF`, then repeat the step."


class ApprovalOutdated(NotApproved):
    code = "approval-outdated"
    remedy = "Send the step as a new attempt, with a new key. It is judged with that label."


class NotAnchored(FednodeError):
    code = "not-anchored"
    retryable = True
    remedy = "Wait for the owner's next anchor, or have it run `fednode anchor create`."


class Unreachable(FednodeError):
    code = "unreachable"
    retryable = True
    remedy = "Check that the peer is running and its address is right, then send the same request."


class Overloaded(FednodeError):
    code = "overloaded"
    retryable = True
    remedy = "Wait a moment, then send the same request with the same key."


class Draining(Unreachable):
    code = "draining"
    remedy = "Send the same request once the peer has restarted, or its standby has taken over."


class UnpinnedCertificate(FednodeError):
    code = "unpinned-certificate"
    remedy = "Check that both sides joined the same manifest, or get a new token or grant file."


class ExpiredCertificate(UnpinnedCertificate):
    code = "expired-certificate"
    remedy = (
        "Its operator must replace it, with that peer stopped: "
        "see docs/how-to/operate/operations.md."
    )


class Unauthenticated(FednodeError):
    code = "unauthenticated"
    remedy = "Pass a file from `fednode token create` or `fednode grant create` for this peer."


class Forbidden(FednodeError):
    code = "forbidden"
    remedy = "Use a token whose scope, actor and lineage cover this request."


class NotAPeer(FednodeError):
    code = "not-a-peer"
    remedy = "Name the peer's directory with -C, or make one with `fednode init`."


class DirectoryBusy(FednodeError):
    code = "directory-busy"
    remedy = "Stop that process, or run `fednode serve` and share it through `fednode.connect`."


class PortBusy(FednodeError):
    code = "port-busy"
    remedy = "Stop what listens there, or change the address in fednode.toml."


class StorageFailure(FednodeError):
    code = "storage-failure"
    remedy = "Check the disk's space and health, then send the same request with the same key."


class DatabaseAway(StorageFailure):
    code = "database-away"
    retryable = True
    remedy = "Check that the database is up and in reach, then send the same request."


class StoreBusy(FednodeError):
    code = "store-busy"
    remedy = "Reach that peer with --token, or wait to take over with `fednode serve --standby`."


class Fenced(Unreachable):
    code = "fenced"
    remedy = "Send the same request to the peer that took over. Restart this one with --standby."


class ObjectsAway(Unreachable):
    code = "objects-away"
    remedy = "Check `[storage]` in fednode.toml, and that the location is mounted or in reach."


class Closed(FednodeError):
    code = "closed"
    remedy = "Use the peer inside its `with` block, or open it again."


class Inherited(FednodeError):
    code = "inherited"
    remedy = "Serve the peer, `fednode.connect` to it, and open each run after the fork."


class Damaged(FednodeError):
    code = "damaged"
    remedy = "Stop the peer, keep a copy of its directory, and restore the store from a backup."


class Frozen(FednodeError):
    code = "frozen"
    remedy = "Stop every copy of this peer. Then serve the newest, or run `fednode recover`."


class WitnessesAbsent(Unreachable):
    code = "witnesses-absent"
    remedy = (
        "Start a witness. If this is the only and the newest copy of the directory, "
        "`fednode anchor create --unwitnessed` signs without one."
    )


class Unconfirmed(Unreachable):
    code = "unconfirmed"
    remedy = "Have whoever holds the peer's directory run `fednode confirm` there."


class Disputed(FednodeError):
    code = "disputed-log"
    remedy = "Run `fednode status`, and take the matter up with that partition's owner."


class AcrossGap(FednodeError):
    code = "across-gap"
    remedy = "Find out what the run did, then have an operator run `fednode release LINEAGE`."


class RetiredKey(Untrusted):
    code = "retired-key"
    remedy = "Ask the partition's owner for a new bundle or anchor, signed with its present key."


class NoAnswer(Unreachable):
    """The transport failed, so whether the request was carried out is unknown."""


class CutOff(NoAnswer):
    remedy = "Send it again. A busy peer ends a call whose client reads or sends too slowly."


class InDoubt(FednodeError):
    code = "in-doubt"
    remedy = "Find out whether the step took effect, and say so with `fednode resolve`."


class StepFailed(FednodeError):
    """A resumed step's recorded failure."""

    code = "step-failed"
    remedy = "Handle it as the first run did, or give a new attempt its own key."
    error = ""
    error_type = ""

    def __str__(self) -> str:
        return self.error


class NotResumable(FednodeError):
    code = "not-resumable"
    remedy = "Use a new lineage. A step can be resumed only if its result is JSON or bytes."


class Erased(NotResumable):
    code = "erased"
    remedy = "An erased value cannot be brought back. Use a new lineage."


class MissingExtra(FednodeError):
    code = "missing-extra"
    remedy = "Install the extra that the message names."


class Unlinked(FednodeError):
    code = "unlinked"
    remedy = "Delegate first and send the delegation's ref, to a receiver that replies under it."


class PayloadMismatch(FednodeError):
    code = "payload-mismatch"
    remedy = "Send exactly the committed name and fields, and find what changed them on the way."


class NoRun(FednodeError):
    code = "no-run"
    remedy = "Call it inside `with peer.run(...)`. Give a thread `fednode.carry(function)`."


class Ungovernable(FednodeError):
    code = "ungovernable"
    remedy = "Remove it from the agent, or replace it with something that can be gated."
