"""HTML from the templates. Whatever a run has named is escaped, with its control characters spelled out."""

import base64
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from raygrad.report import sheets, wording
from raygrad.values import printable

_LARGEST_32 = np.finfo(np.float32).max


def render(template: str, **context: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(context)


def _packed(values: np.ndarray) -> dict[str, Any]:
    """An array in JSON, which has no NaN or infinity of its own. plots.js unpacks it."""
    if values.dtype.kind == "i":
        return {"int32": base64.b64encode(values.astype("<i4").tobytes()).decode()}
    values = np.where(np.isinf(values), values, values.clip(-_LARGEST_32, _LARGEST_32))
    return {"float32": base64.b64encode(values.astype("<f4").tobytes()).decode()}


def _finalized(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("raygrad.report"),
    autoescape=True,
    finalize=_finalized,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(sheets=sheets, wording=wording)
_ENVIRONMENT.tests["spark"] = lambda cell: isinstance(cell, sheets.Spark)
_ENVIRONMENT.policies["json.dumps_kwargs"] = {"default": _packed, "separators": (",", ":"), "allow_nan": False}
