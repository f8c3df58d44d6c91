import pytest
from msgspec.structs import replace

from fednode.errors import BadFile
from fednode.peer.config import Config

CONFIG = Config(prefix="bank.example", listen="[::1]:7400", api="localhost:7401")
TEXT = CONFIG.to_toml()


def read(tmp_path, text):
    (tmp_path / "fednode.toml").write_bytes(text.encode())
    return Config.read(tmp_path / "fednode.toml")


@pytest.mark.parametrize(
    "text",
    [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n\r\n"), TEXT.replace("10.0", "10")],
    ids=["clean", "bom", "crlf", "integer"],
)
def test_a_resaved_file_reads_the_same(tmp_path, text):
    assert read(tmp_path, text) == CONFIG


def test_an_evaluator_at_any_path_is_written_and_read_back(tmp_path):
    config = replace(
        CONFIG, evaluator='../r\u00e8gles \U0001f512/a\\"b.token', evaluator_deadline=0.5
    )
    assert read(tmp_path, config.to_toml()) == config


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("anchor_every", "anchor_evry", "anchor_evry"),
        ("anchor_every = 10.0", 'anchor_every = "10s"', "anchor_every"),
        ("10.0", "0", "anchor_every must be above 0"),
        ("5.0", "nan", "parent_deadline must be above 0"),
        ('"sha256"', '"md5"', "hash: 'md5'"),
        ('"bank.example"', '"Bank"', "prefix: 'Bank'"),
        ("localhost:7401", "localhost", "api: 'localhost' is not an address"),
        ("localhost:7401", "0.0.0.0:7400", "both use port 7400"),
        ('store = ""', 'store = "my.db"', "store: this is not a URL"),
        ('store = ""', "store = ", "line 14"),
        ('evaluator = ""', "evaluator = true", "evaluator"),
        ('evaluator = ""', r'evaluator = "a\u0000b"', "evaluator: .* is not a path"),
        ("evaluator_deadline = 5.0", "evaluator_deadline = 0", "evaluator_deadline must be above"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, cause):
    with pytest.raises(BadFile, match=f"fednode.toml: .*{cause}"):
        read(tmp_path, TEXT.replace(old, new))
