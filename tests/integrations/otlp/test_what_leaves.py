"""A producer sends one text in several fields, and often only a piece of it."""

import json

import pytest

from fednode.integrations.importing import import_file
from tests.integrations.otlp.test_import import RUN

STORY = "My neighbour has been opening my post, and I want that to stop."


def trace(*spans):
    listed = [
        {
            "traceId": trace * 32,
            "spanId": f"{number:016x}",
            "name": "s",
            "startTimeUnixNano": "1",
            "endTimeUnixNano": "2",
            "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in own.items()],
        }
        for number, (trace, own) in enumerate(spans, 1)
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}


def prompt(text):
    return {"openinference.span.kind": "LLM", "llm.input_messages.0.message.content": text}


def disclosed(peer, tmp_path, **scope):
    peer.disclose(RUN, out=tmp_path / "out.fedproof", reveal_all=True, **scope)
    return (tmp_path / "out.fedproof").read_bytes()


def test_what_a_prompt_was_built_from_goes_with_it(peer, shared, tmp_path):
    import_file(peer, shared / "samples" / "otlp-openinference-langchain-rag.json", RUN)
    secrets = (b"revenue in Q4 2023", b"reported strong fourth quarter")
    whole = disclosed(peer, tmp_path)
    assert all(secret in whole for secret in secrets)
    closed = disclosed(peer, tmp_path, withhold=["messages"])
    assert [secret for secret in secrets if secret in closed] == []
    peer.erase(RUN, ["messages"], with_copies=True)
    stored = b"".join(one.read_bytes() for one in (tmp_path / "bank").rglob("*") if one.is_file())
    left = disclosed(peer, tmp_path) + stored
    assert [secret for secret in secrets if secret in left] == []


@pytest.mark.parametrize(
    ("text", "copy", "secret"),
    [
        (STORY, STORY[:25] + "... [truncated]", b"neighbour"),
        (STORY, json.dumps({"body": json.dumps({"content": STORY})})[:55], b"neighbour"),
        ("隣人が私の郵便物を開けています。", "隣人が私の郵便物…", "郵便".encode()),
        ("#4711", json.dumps({"messages": [{"role": "user", "content": "#4711"}]}), b"#4711"),
        ('Call refund({"order": "A-17"}).', '{"order": "A-17"}', b"A-17"),
    ],
)
def test_a_cut_or_short_copy_goes_too(text, copy, secret, peer, take, tmp_path):
    take(trace(("a", prompt(text) | {"input.value": copy})))
    assert secret in disclosed(peer, tmp_path)
    assert secret not in disclosed(peer, tmp_path, withhold=["messages"])
    peer.erase(RUN, ["messages"], with_copies=True)
    assert secret not in disclosed(peer, tmp_path)


def test_other_words_and_other_traces_stay(peer, take):
    own = prompt(STORY) | {"input.value": "My neighbour has a cat."}
    take(trace(("a", own), ("b", {"input.value": STORY[:25]})))
    peer.erase(RUN, ["messages"], with_copies=True)
    kept = {node.fields.get("input") for node in peer.query(RUN)}
    assert kept == {None, "My neighbour has a cat.", STORY[:25]}
