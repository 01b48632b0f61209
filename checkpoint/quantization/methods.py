"""From the quantization_config in a config.json to a method that we read, or a refusal."""

import json
import re
from typing import Any

from msgspec import ValidationError

from ..config import CheckpointError, refusal
from ..tensors import without_towers
from . import awq, compressed, fp8, gptq
from .method import Method, Unsupported
from .mxfp4 import Mxfp4

_METHODS = {
    "awq": ("AWQ", awq.parse),
    "gptq": ("GPTQ", gptq.parse),
    "compressed-tensors": ("compressed-tensors", compressed.parse),
    "fp8": ("FP8", fp8.parse),
    "fbgemm_fp8": ("FP8", fp8.parse),
}


def method_of(name: str, config: dict[str, Any]) -> Method | Mxfp4 | None:
    """None if the weights are not quantised."""
    if config.get("quantization"):
        raise refusal(name, "weights quantised by MLX")
    if not (raw := config.get("quantization_config") or config.get("compression_config")):
        return None
    try:
        if not isinstance(raw, dict) or not isinstance(method := _method_named(raw), str):
            raise ValidationError("it names no quant_method")
        if method.lower() == "mxfp4" and config.get("model_type") == "gpt_oss":
            return Mxfp4(name)
        if method.lower() not in _METHODS:
            raise Unsupported(f"weights quantised by {method!r}")
        title, parse = _METHODS[method.lower()]
        settings = without_towers(json.dumps(raw))
        return Method(name, title, parse(json.loads(settings)), settings)
    except Unsupported as feature:
        raise refusal(name, str(feature)) from None
    except (ValidationError, re.error) as error:
        fault = f"the pattern {error.pattern!r}: {error}" if isinstance(error, re.error) else error
        raise CheckpointError(
            f"{name} has a malformed quantization_config ({fault}); "
            "mend config.json, or quantize_config.json if the settings are there"
        ) from None


def _method_named(raw: dict[str, Any]) -> object:
    is_bitsandbytes = raw.get("load_in_4bit") or raw.get("load_in_8bit")
    return raw.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else None)
