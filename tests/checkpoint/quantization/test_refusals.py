"""What cannot be served with its makers' values is named, in one line."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from quantized import awq, compressed, edit_config, fp8, gptq, group, save_quantized
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find
from twinpool.checkpoint.reading import config_of
from twinpool.engine.quantization.tensors import Tensors

AWQ, GPTQ = awq()[0], gptq()[0]
PACKED = compressed(group(num_bits=4, group_size=32, symmetric=False))
LAST = "model.layers.1.mlp.down_proj"


def with_group(*args, **weights):
    return PACKED[0] | {"config_groups": {"group_0": group(*args, **weights)}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(({"quant_method": m}, f"by '{m}'") for m in ("bitsandbytes", "exl2", "mxfp4", "quark")),
        ({"load_in_4bit": True}, "by 'bitsandbytes'"),
        (AWQ | {"version": "gemv"}, "AWQ weights in the layout 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "layout 'llm-awq'"),
        (AWQ | {"bits": 8}, "AWQ weights of 8 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "layout 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "layout 'marlin'"),
        (GPTQ | {"format": "gptq_p"}, "layout 'gptq_p'"),
        (GPTQ | {"dynamic": {".*": {"bits": 5}}}, "GPTQ weights of 5 bits"),
        (GPTQ | {"pack_dtype": "int16"}, "packed in 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "an adapter"),
        (PACKED[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (PACKED[0] | {"transform_config": {"config_groups": {}}}, "transforms"),
        (PACKED[0] | {"moe_sparsity_config": {"method": "prune"}}, "expert sparsity"),
        (with_group("nvfp4-pack-quantized"), "nvfp4"),
        (with_group("mxfp4-pack-quantized"), "mxfp4"),
        (with_group("dense"), "format 'dense'"),
        (with_group("float-quantized", type="float", num_bits=4), "'float' in 4 bits"),
        (with_group(strategy="tensor_group"), "strategy 'tensor_group'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "GPTQModel's scales"),
        ("awq", "malformed.*no quant_method"),
        ({"quant_method": ["awq"]}, "malformed.*no quant_method"),
        ({"quant_method": "gptq"}, "malformed.*`bits`"),
        (AWQ | {"group_size": "128"}, "malformed.*group_size"),
        (AWQ | {"group_size": -2}, "malformed.*group_size"),
        (GPTQ | {"dynamic": {"-:*.gate": {}}}, r"malformed.*pattern '\*.gate'"),
        (PACKED[0] | {"ignore": ["re:("]}, "malformed.*pattern"),
        (with_group(strategy="group"), "malformed.*'group' has no size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "malformed.*weight_block_size"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_read(original, settings, named):
    raw = json.loads((original() / "config.json").read_text())
    with pytest.raises(CheckpointError, match=named):
        config_of("model", raw | {"quantization_config": settings})


def test_mlx_and_families_that_run_through_transformers_are_refused():
    with pytest.raises(CheckpointError, match="MLX"):
        config_of("model", {"model_type": "llama", "quantization": {"bits": 4, "group_size": 64}})
    with pytest.raises(CheckpointError, match=r"AWQ weights.*'cohere2'.*through transformers"):
        config_of("model", {"model_type": "cohere2", "quantization_config": AWQ})


def damaged(original, tmp_path, method, tensor, change):
    folder, _ = save_quantized(original(), tmp_path, method)
    tensors = load_file(folder / "model.safetensors")
    if (changed := change(tensors.pop(f"{LAST}.{tensor}"))) is not None:
        tensors[f"{LAST}.{tensor}"] = changed.contiguous()
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    return find(str(folder))


@pytest.mark.parametrize(
    ("method", "tensor", "change", "named"),
    [
        (awq(), "qweight", lambda t: None, f"lacks the tensor {LAST}.weight"),
        (awq(), "qzeros", lambda t: None, f"lacks the tensor {LAST}.qzeros"),
        (awq(), "scales", lambda t: t.T, r"scales is \[96, 5\].*implies \[5, 96\]"),
        (awq(), "qweight", lambda t: t.short(), "qweight is I16.*implies I32"),
        (awq(), "qweight", lambda t: t.flatten(), "implies a matrix"),
        (gptq(desc_act=True), "g_idx", lambda t: None, f"lacks the tensor {LAST}.g_idx"),
        (gptq(), "g_idx", lambda t: t[1:], r"g_idx is \[159\]"),
        (gptq(bits=3), "qweight", lambda t: t[1:], "implies 3-bit codes"),
        (PACKED, "weight_shape", lambda t: t + 8, "weight_packed is"),
        (PACKED, "weight_shape", lambda t: -t, "weight_shape says"),
        (PACKED, "weight_zero_point", lambda t: None, "lacks the tensor.*weight_zero_point"),
        (fp8(), "weight_scale", lambda t: None, f"lacks the tensor {LAST}.weight_scale;"),
        (fp8([32, 32], "weight_scale_inv"), "weight_scale_inv", lambda t: t[:1, :1], "implies"),
        (fp8(), "weight", lambda t: t.view(torch.int8), "weight is I8"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named_before_any_is_unpacked(
    original, tmp_path, method, tensor, change, named
):
    with pytest.raises(CheckpointError, match=named):
        Tensors(damaged(original, tmp_path, method, tensor, change))


@pytest.mark.parametrize(
    ("method", "tensor", "change", "named"),
    [
        (awq(), "scales", lambda t: t / 0, "scales that are not finite"),
        (PACKED, "weight_scale", lambda t: t * 1e7, "float16 cannot hold"),
        (gptq(bits=8), "g_idx", lambda t: t + 1, "groups that have no scale"),
        (gptq(), "g_idx", lambda t: t.roll(1), "g_idx scatters.*no activation order"),
        (gptq(desc_act=True), "g_idx", lambda t: t.index_fill(0, t.argmax(), 0), "of one size"),
        (gptq(), "qzeros", lambda t: t + 1, "qzeros has zero points.*symmetric"),
        (compressed(group("int-quantized", num_bits=4)), "weight", lambda t: t * 2, "wider codes"),
    ],
)
def test_values_that_cannot_be_right_are_named(original, tmp_path, method, tensor, change, named):
    with pytest.raises(CheckpointError, match=named):
        tiny.backend(damaged(original, tmp_path, method, tensor, change))


def test_scales_too_small_for_float16_are_announced_once(original, tmp_path, caplog):
    tiny.backend(damaged(original, tmp_path, PACKED, "weight_scale", lambda t: t * 1e-6))
    assert sum("too small for float16" in line and LAST in line for line in caplog.messages) == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"modules_to_not_convert": ["o_proj"]}, "o_proj.qweight is quantised.*implies floats"),
        ({"group_size": 16}, r"scales is \[3, 128\].*implies \[6, 128\]"),
        ({"quant_method": "gptq"}, "scales is"),
    ],
)
def test_a_config_that_is_not_of_these_files_is_named(original, tmp_path, change, named):
    folder, floats = save_quantized(original(), tmp_path, awq())
    edit_config(folder, quantization_config=AWQ | change)
    with pytest.raises(CheckpointError, match=named):
        Tensors(find(str(folder)))
    edit_config(floats, quantization_config=AWQ)
    with pytest.raises(CheckpointError, match=r"q_proj\.weight is F32.*implies 4-bit codes"):
        Tensors(find(str(floats)))
