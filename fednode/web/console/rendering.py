"""Templates, in which whatever is shown stays text.

Invariant: every value is escaped, with its control and bidi characters spelled out.
"""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse, Response

from fednode.text import printable


def as_text(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value), keep="\n")


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def html(template: str, status: int, /, **values: object) -> Response:
    return HTMLResponse(_TEMPLATES.get_template(template).render(values), status)


def load(*templates: str) -> None:
    """For those that the event loop draws, which must not wait for the disk."""
    for template in templates:
        _TEMPLATES.get_template(template)
