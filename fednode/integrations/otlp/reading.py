"""Applies the conventions to one span: what it is, what was sent, and what came back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from fednode.integrations.otlp.attributes import LIST_ITEM, Attributes, Unpack, is_among
from fednode.integrations.otlp.conventions import EventRule, Sources, SpanRule, conventions
from fednode.integrations.otlp.messages import elided_texts, messages_of
from fednode.integrations.otlp.spans import LogRecord, Span, filled

# A tool's span may carry its agent's model, and a part of a call that call's id.
_ONLY_FOR = {"model": ("model", "agent", "record"), "call_id": ("tool",)}
_PACKED_FIELDS = ("input", "output", "instructions", "documents", "embeddings")
_SOURCE = re.compile(r"\{(.+?)\}")


class SpanKind:
    """What a span is, by its own attributes."""

    def __init__(self, span: Span, unpack: Unpack) -> None:
        facts = {"@name": span.name, "@scope": span.context.get("scope", {}).get("name", "")}
        self.attributes = own = Attributes(span.attributes, unpack, facts)
        self.files = [one for one in conventions() if not one.when or any(map(own.meet, one.when))]
        rules = (rule for file in self.files for rule in file.span if own.meet(rule.when))
        self.rule = next(rules, SpanRule("other"))

    def rule_for(self, event: str) -> EventRule | None:
        rules = (rule for file in self.files for rule in file.event if event in rule.names)
        return next((rule for rule in rules if self.attributes.meet(rule.when)), None)

    def has_failed(self) -> bool:
        return any(self.attributes.meet(one) for file in self.files for one in file.failed)

    def name(self) -> str | None:
        for template in self.rule.name:
            values = map(self.attributes.get, _SOURCE.findall(template))
            if all(isinstance(value, str) and value.strip() for value in values):
                return _SOURCE.sub(lambda source: self.attributes.get(source[1]), template)
        return None


class Reading:
    def __init__(self, span: Span, unpack: Unpack, rule: SpanRule | None = None) -> None:
        self._kind = kind = SpanKind(span, unpack)
        self._attributes, self._unpack = kind.attributes, unpack
        self._aside: dict[str, Any] = {}
        # Fields that were begun from single keys.
        self._pieced: set[str] = set()
        self._message: dict[str, Any] = {}
        kind.rule = rule = rule or kind.rule
        self.role, self.name = rule.role, kind.name()
        self._tidy()
        rest = kind.attributes.rest
        self._aside |= {name: rest.pop(name) for name in rule.overwritten if name in rest}
        self._set_placeholders_aside()
        events = [self._absorb(event) for event in span.events]
        records = [self._absorb(_as_event(record, span)) for record in span.records]
        self._set_placeholders_aside()
        self.failed = span.status == "error" or bool(span.failed_part) or kind.has_failed()
        sent = [rule.step, *(file.step for file in kind.files)]
        self.step = self._fields(sent, "user", "input")
        came_back = [rule.outcome, *(file.outcome for file in kind.files)]
        self.outcome = self._fields(came_back, "assistant", "output")
        # An attribute may be set at any time, so one that no file knows may be a result.
        request = self._request(sent, came_back)
        after = {k: v for k, v in kind.attributes.rest.items() if k not in request}
        self.step |= filled(other_attributes=request)
        self.outcome |= filled(
            other_attributes=self._aside | after, span_events=events, log_records=records
        )

    def _tidy(self) -> None:
        attributes, files = self._attributes, self._kind.files
        encoded = {name for file in files for name in file.encoded}
        packed = [pattern for file in files for pattern in file.packed]
        for name in attributes.rest:
            if name in encoded:
                attributes.decode(name)
            elif is_among(name, packed):
                attributes.unpack_parts(name)
        for source in self._kind.rule.repeats:
            attributes.move(source, lambda _: None, lists=False)

    def _set_placeholders_aside(self) -> None:
        rest = self._attributes.rest
        found = [name for name, value in rest.items() if value in elided_texts()]
        for file in self._kind.files:
            for condition in filter(self._attributes.meet, file.placeholders):
                found += condition
        self._aside |= {name: rest.pop(name) for name in dict.fromkeys(found)}

    def _absorb(self, event: dict[str, Any]) -> dict[str, Any]:
        """Returns what is left of the event."""
        if (rule := self._kind.rule_for(event.get("name", ""))) is None:
            return event
        left, own = dict(event), dict(event.get("attributes", {}))
        if rule.append_to:
            self._append(rule, left, own)
        for name in list(own):
            target = rule.lift.get(name, name if "*" in rule.lift else None)
            if target and self._attributes.add(target, own[name]):
                del own[name]
        left.pop("attributes", None)
        return left | filled(attributes=own)

    def _append(self, rule: EventRule, event: dict[str, Any], own: dict[str, Any]) -> None:
        rest = self._attributes.rest
        if not isinstance(listed := rest.setdefault(rule.append_to, _Appended()), _Appended):
            return
        if not rule.speaker:
            listed.append({key: own.pop(key) for key in list(own)})
            return
        if (body := event.pop("body") if "body" in event else own.pop(rule.body, None)) is None:
            # A message's keys have no dots, as those of the event's own attributes do.
            body = {key: own.pop(key) for key in list(own) if "." not in key}
        message = self._unpack(body)
        message = dict(message) if isinstance(message, dict) else {"content": body}
        for key in rule.packed:
            parts = self._unpack(message.get(key))
            if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
                message[key] = parts
        listed.append({"role": rule.speaker} | message)

    def _fields(self, tables: list[Sources], speaker: str, main: str) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for field, source in _each(tables):
            if self.role not in _ONLY_FOR.get(field, (self.role,)):
                continue
            # Messages on a tool's span only wrap its arguments or its result.
            if field == "messages" and self.role == "tool" and main in fields:
                continue
            put = partial(self._put, fields, field, speaker)
            self._attributes.move(source, put, lists=field not in ("input", "output"))
        return fields

    def _put(self, fields: dict[str, Any], field: str, speaker: str, given: Any) -> Any:
        """Returns what differs from that which the field has."""
        name, _, key = field.partition(".")
        if name == "messages" and key:
            return self._add_to_message(fields, {"role": speaker, key: given}, given)
        if name == "messages":
            value: Any = messages_of(given, speaker, self._unpack)
        else:
            value = self._unpack(given) if field in _PACKED_FIELDS else given
        if key:
            value = {key: value}
            if name not in fields:
                self._pieced.add(name)
        known = fields.setdefault(name, value)
        if known is value or known == value:
            return None
        if not (isinstance(known, dict) and isinstance(value, dict)):
            return given
        if not key and name not in self._pieced:
            # Two whole values are two accounts, and to merge them would invent a third.
            return given
        fields[name] = value | known
        differing = {one: value[one] for one in value if fields[name][one] != value[one]}
        return (given if key else differing) if differing else None

    def _add_to_message(self, fields: dict[str, Any], piece: dict[str, Any], given: Any) -> Any:
        """Some producers give each key of one message an attribute of its own."""
        if "messages" not in fields:
            self._message = {}
        elif not self._message or self._message | piece != piece | self._message:
            return given
        self._message |= piece
        fields["messages"] = messages_of(self._message, piece["role"], self._unpack)
        return None

    def _request(self, sent: list[Sources], came_back: list[Sources]) -> dict[str, Any]:
        # A result may repeat the call's id, and is a result all the same.
        sources = _attributes_of(sent) - _attributes_of(came_back)
        patterns = [pattern for file in self._kind.files for pattern in file.request]
        return {
            name: value
            for name, value in self._attributes.rest.items()
            if name in sources
            or is_among(name, patterns)
            or ((item := LIST_ITEM.fullmatch(name)) and item[1] in sources)
        }


class _Appended(list[dict[str, Any]]):
    """Made of events, unlike a list that a span came with, which must not change."""


@cache
def joining_attributes() -> dict[str, str]:
    """By the name of an event, the attribute that says which call it tells of."""
    rules = (rule for file in conventions() for rule in file.event if rule.joins)
    return {name: rule.joins for rule in rules for name in rule.names}


def _each(tables: list[Sources]) -> Iterator[tuple[str, str]]:
    return ((field, one) for table in tables for field in table for one in table[field])


def _attributes_of(tables: list[Sources]) -> set[str]:
    return {source.partition("/")[0] for _, source in _each(tables)}


def _as_event(record: LogRecord, span: Span) -> dict[str, Any]:
    context = {key: one for key, one in record.context.items() if span.context.get(key) != one}
    event = filled(name=record.name, time_unix_nano=str(record.time), attributes=record.attributes)
    return event | context | ({} if record.body is None else {"body": record.body})
