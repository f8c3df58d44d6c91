"""An event's body: the standard one, or a message that a chat's incoming webhook takes."""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import quote, urlsplit

import msgspec

from fednode.daemon.services.webhooks.events import TEST, WebhookEvent
from fednode.graph.times import format_time
from fednode.peer import webhook_config as names
from fednode.trust.addresses import is_loopback

_SENTENCES = {
    names.WAITING: "A step waits for approval.",
    names.APPROVED: "A step was given an approval.",
    names.DENIED: "A step was denied.",
    names.FORKED: "A member has signed two histories of its log.",
    names.FROZEN: "A peer has frozen, and admits no step.",
    names.QUORUM_LOST: "Too few witnesses can cosign a peer's log.",
    names.QUORUM_REGAINED: "Enough witnesses can cosign a peer's log again.",
    TEST: "This is a test of a fednode webhook.",
}
_OPEN = "Open the console"
_MOST_SHOWN = 200
# None of these ends a code span or starts a mention or a link in angle brackets.
_PLAIN = " _-./:,=+~()'?"


def body_of(event: WebhookEvent, format: str, web_url: str) -> bytes:
    """`web_url` is empty for a peer with no web port."""
    return msgspec.json.encode(_FORMATS[format](event, _link(event, web_url)))


def _link(event: WebhookEvent, web_url: str) -> str | None:
    if not web_url:
        return None
    if is_loopback(urlsplit(web_url).hostname or ""):
        web_url = web_url.replace("https://", "http://", 1)
    page = f"step?ref={quote(event.ref, safe='')}" if event.ref else "federation"
    return f"{web_url}/console/{page}"


def _standard(event: WebhookEvent, link: str | None) -> object:
    data: dict[str, object] = {"partition": event.partition, "link": link}
    if event.ref:
        data |= {key: getattr(event, key) for key in ("ref", "lineage", "name", "waiting")}
    if event.type == names.WAITING:
        data["again"] = event.again
    return {"type": event.type, "timestamp": format_time(event.time), "data": data}


def _slack(event: WebhookEvent, link: str | None) -> object:
    """Slack parses `text`, and never a `plain_text` object."""
    lines = [_sentence(event), *(f"{label}: {value}" for label, value in _facts(event, link))]
    texts: list[object] = [{"type": "plain_text", "text": "\n".join(lines), "emoji": False}]
    if link:
        texts.append({"type": "mrkdwn", "text": f"<{link}|{_OPEN}>", "verbatim": True})
    return {"text": lines[0], "blocks": [{"type": "section", "text": text} for text in texts]}


def _mattermost(event: WebhookEvent, link: str | None) -> object:
    """It would take the standard body's `type` for the type of the post."""
    lines = [_sentence(event), *(f"{label}: `{value}`" for label, value in _facts(event, link))]
    return {"text": "\n".join([*lines, f"[{_OPEN}]({link})"] if link else lines)}


def _sentence(event: WebhookEvent) -> str:
    if event.type == names.WAITING and not event.waiting:
        return "A step waited for approval, and waits no longer."
    if event.again:
        return "A step waits for approval again."
    if event.type == names.APPROVED and event.waiting:
        return "A step was given an approval, and still waits."
    return _SENTENCES[event.type]


def _facts(event: WebhookEvent, link: str | None) -> list[tuple[str, str]]:
    if not event.ref:
        return [("Partition", event.partition)]
    facts = [("Step", _inert(event.name)), ("Run", _inert(event.lineage))]
    # With no console, the ref is what `fednode approve` needs.
    return facts if link else [*facts, ("Ref", event.ref)]


def _inert(text: str) -> str:
    spelled = "".join(
        char if char.isalnum() or char in _PLAIN else f"\\u{ord(char):04x}"
        for char in text[:_MOST_SHOWN]
    )
    return spelled + "…" * (len(text) > _MOST_SHOWN)


_FORMATS: dict[str, Callable[[WebhookEvent, str | None], object]] = {
    names.STANDARD: _standard,
    names.SLACK: _slack,
    names.MATTERMOST: _mattermost,
}
