"""The figures computed the obvious way in float64, and the inputs that every backend must get right."""

import dataclasses
import math
import mmap

import pytest
import torch

from raygrad import WeightStats

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
TOLERANCE = 1e-5


def float64_values(tensor):
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().flatten()


def expected(tensor):
    values = float64_values(tensor)
    finite = values[values.isfinite()]
    if not len(finite):
        return WeightStats(math.nan, math.nan, math.nan, math.nan, 0.0, 0, len(values), 0.0)
    return WeightStats(
        mean=finite.mean().item(),
        std=(finite - finite[0]).std(correction=0).item(),
        min=finite.min().item(),
        max=finite.max().item(),
        sparsity=(finite.abs() < 1e-8).sum().item() / len(finite),
        count=len(finite),
        nonfinite=len(values) - len(finite),
        norm=finite.norm().item(),
    )


def assert_matches(actual, wanted, label=""):
    """Only the mean, std and norm may be rounded."""
    rms = wanted.norm / math.sqrt(max(wanted.count, 1))
    allowed = {"mean": TOLERANCE * rms, "std": TOLERANCE * wanted.std, "norm": TOLERANCE * wanted.norm}
    for field, value in dataclasses.asdict(wanted).items():
        close = pytest.approx(value, rel=0, abs=allowed.get(field, 0), nan_ok=True)
        assert getattr(actual, field) == close, f"{field} of {label}"


def assert_records_match(records, tensors, labels=None):
    assert records.dtype == torch.float64
    measured = WeightStats.from_records(records.cpu().numpy())
    for label, stats, tensor in zip(labels or range(len(tensors)), measured, tensors, strict=True):
        assert_matches(stats, expected(tensor), label)


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def replaced(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def huge_zeros(size):
    """float16 zeros that take no memory until they are written to."""
    memory = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=torch.float16)


def hard_values(dtype):
    """Each spans whole blocks and a ragged end on every backend."""
    size, limits = 17_001, torch.finfo(dtype)
    x, ones = normal(size), torch.ones(size, dtype=torch.float64)
    largest, smallest = min(limits.max, 1e150), max(limits.smallest_normal, 1e-140)
    cases = {
        "normal": x * 0.02,
        "mean 1000, std 0.001": 1000 + x * 0.001,
        "near 1e30": 1e30 * (1 + x / 10),
        "around zero at 1e30": 1e30 * x,
        "near 1e-30": 1e-30 * (1 + x / 10),
        "around zero at 1e-30": 1e-30 * x,
        "squares are subnormal": 1e-21 * x,
        "the largest": largest * x.sign(),
        "the largest, constant": largest * ones,
        "subnormal": smallest / 4 * x,
        "huge, then tiny": torch.cat([1e30 * x[:8192], 1e-30 * x[8192:]]),
        "every magnitude": x * 10 ** (x.flip(0) * 8).clamp(-35, 35),
        "constant": 0.1 * ones,
        "constant but for one step": replaced(ones, 5000, 1 + max(limits.eps, 1e-9)),
        "two values": 0.3 + 0.4 * (torch.arange(size) % 2),
        "a trend": torch.arange(size) * 0.37,
        "an outlier first": replaced(x * 1e-3, 0, 6e4),
        "an outlier last": replaced(x * 1e-3, -1, -6e4),
        "all negative": -x.abs() - 1,
        "zeros": 0 * x,
        "half zeros": x.relu(),
        "around the zero threshold": 1e-8 * (1 + x.round() * limits.eps) * x.flip(0).sign(),
        "one NaN": replaced(x, 4097, math.nan),
        "one NaN in a constant": replaced(ones, 100, math.nan),
        "NaN first, mean 1000": replaced(1000 + x * 0.001, slice(0, 9000), math.nan),
        "both infinities": replaced(replaced(x, slice(0, None, 7), math.inf), slice(3, None, 11), -math.inf),
        "NaN among 1e-30": replaced(1e-30 * x, slice(0, None, 100), math.nan),
        "all NaN": math.nan * ones,
        "all infinite": math.inf * ones,
    }
    return {name: values.to(dtype) for name, values in cases.items()}


def hard_layouts(dtype):
    x = normal(4, 6, 5, 7).to(dtype)
    matrix = x.view(24, 35).relu()
    repeated = torch.sparse_coo_tensor([[1, 4, 1]], x[0, 0, :3], (9, 7), check_invariants=True)
    return {
        "empty": x[:0],
        "empty and expanded": x[:0, :1].expand(0, 3, 5, 7),
        "expanded to nothing": x[:1].expand(0, 6, 5, 7),
        "scalar": x[1, 2, 3, 4],
        "parameter": torch.nn.Parameter(x),
        "transposed": x.permute(2, 0, 3, 1),
        "strided": x[:, ::2, 1:, ::3],
        "a column": matrix[:, 3],
        "channels last": x.contiguous(memory_format=torch.channels_last),
        "channels last, sliced": x.contiguous(memory_format=torch.channels_last)[:, :3],
        "expanded": replaced(x, (0, 0, 0, 0), math.nan)[:, :1].relu().expand(4, 9, 5, 7),
        "an expanded scalar": x[0, 0, 0, 1].expand(50, 3),
        "overlapping windows": x.flatten().unfold(0, 5, 2),
        "sparse": matrix.to_sparse(),
        "sparse and positive": (matrix + 1).tril().to_sparse(),
        "sparse with repeated rows": repeated,
        "sparse with no values": torch.zeros(3, 4, dtype=dtype).to_sparse(),
        "CSR": matrix.to_sparse_csr(),
        "block sparse": matrix.tril().to_sparse_bsc((4, 5)),
    }


def other_dtypes():
    x = normal(300)
    pairs = torch.complex(x.float(), x.flip(0).float() + 1)
    return {
        "bool": x > 0,
        **{str(dtype): (x * 30).to(dtype) for dtype in (torch.int8, torch.int16, torch.int32)},
        "uint8": torch.arange(256).to(torch.uint8),
        "int64 beyond float32": 2**40 + (x * 5).long(),
        **{str(dtype): (x * 9).to(dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)},
        "complex": pairs,
        "complex128": pairs.cdouble(),
        "conjugate view": pairs.conj(),
        "negated view": pairs.clone().conj().imag,
        "contiguous negated view": pairs[:1].clone().conj().imag,
        "sparse complex": (pairs * (x > 0)).to_sparse(),
    }
