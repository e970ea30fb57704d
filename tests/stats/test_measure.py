"""What callers may rely on besides the figures, and what is refused."""

import contextlib
import doctest
import weakref
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from raygrad import UnmeasurableError, WeightStats, measure
from raygrad.stats import batch, cpu, record
from raygrad.stats.measure import measure_records
from tests.stats.reference import assert_matches, assert_records_match, expected, normal


class Tagged(torch.Tensor):
    pass


def freed_view():
    whole = torch.ones(1000)
    view = whole[500:]
    whole.untyped_storage().resize_(0)
    return view


def test_the_docstrings_example():
    (example,) = doctest.DocTestFinder().find(measure, globs={"measure": measure, "torch": torch})
    assert doctest.DocTestRunner().run(example) == (0, 2)


def test_a_state_dict_comes_back_by_name():
    state = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).state_dict()
    measured = measure(state)
    assert list(measured) == list(state)
    for name, tensor in state.items():
        assert_matches(measured[name], expected(tensor), name)


def test_no_tensors():
    assert measure({}) == {}
    assert measure_records([]).shape == (0, record.WIDTH)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.as_subclass(Tagged),
        lambda x: x.to_mkldnn(),
        lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.qint8),
        lambda x: torch.nested.nested_tensor([x[:1], x[1:]]),
        lambda x: torch.nested.nested_tensor([x[:1], x[1:]]).transpose(1, 2),
    ],
    ids=["subclass", "mkldnn", "quantized", "nested", "nested and transposed"],
)
def test_rare_tensors(wrap):
    values = torch.arange(12.0).view(4, 3)
    assert_records_match(measure_records([values, wrap(values)]), [values, values])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "no gradient"),
        (lambda: [1.0], "not a tensor"),
        (lambda: torch.ones(3, device="meta")[1:], "meta device"),
        (lambda: torch.ones(0, device="meta"), "meta device"),
        (torch.nn.UninitializedParameter, "forward pass"),
        (freed_view, "not allocated"),
        (lambda: torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "Unpack"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "subclass"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(make, message):
    for tensors in ({"bad": make()}, {"good": torch.ones(2), "bad": make()}):
        with pytest.raises(UnmeasurableError, match=f"'bad'.*{message}"):
            measure(tensors)


def test_a_tensor_inside_vmap_is_refused():
    with pytest.raises(UnmeasurableError, match="transform"):
        torch.vmap(lambda row: measure_records([row]))(torch.ones(2, 3))


def test_a_list_is_refused():
    with pytest.raises(UnmeasurableError, match="named_parameters"):
        measure([torch.ones(2)])


def measure_a_dtensor():
    sharded = distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(UnmeasurableError, match="to_local"):
        WeightStats.of(torch.nn.Parameter(sharded))
    return WeightStats.of(sharded.to_local())


def test_a_dtensor_is_refused_and_its_parts_merge(ranks):
    first, second = ranks(2).run(measure_a_dtensor)
    assert_matches(first.merge(second), expected(torch.arange(6.0)))


def measure_in_every_mode(tensors):
    modes = [
        contextlib.nullcontext(),
        torch.inference_mode(),
        torch.autocast(tensors[0].device.type),
        torch.device("meta"),
    ]
    state, results = torch.get_rng_state(), []
    for mode in modes:
        with mode:
            results.append(measure_records(tensors))
    assert torch.equal(state, torch.get_rng_state())
    assert not any(result.requires_grad for result in results)
    return torch.cat(results)


def test_torchs_modes_change_nothing(backend):
    weight = normal(30, 40).float().requires_grad_()
    tensors = [weight, weight.detach()[:, ::2].requires_grad_(), torch.eye(3).to_sparse()]
    assert_records_match(backend(measure_in_every_mode, tensors), tensors * 4)


def test_from_an_autograd_hook():
    weight, seen = torch.nn.Parameter(normal(100)), []
    weight.register_hook(lambda gradient: seen.append(measure_records([gradient])))
    (gradient,) = torch.autograd.grad(weight.square().sum(), weight, create_graph=True)
    assert_records_match(seen[0], [gradient])


def test_from_a_compiled_function():
    compiled = torch.compile(lambda x: measure_records([x * 2]), backend="eager")
    for values in (normal(100), normal(100, seed=1)):
        assert_records_match(compiled(values), [values * 2])


def test_an_expanded_tensor_is_not_materialized():
    stats = WeightStats.of(torch.tensor([0.0, 2.0]).expand(2**32, 2))
    assert stats == WeightStats(1, 1, 0, 2, 0.5, 2**33, 0, pytest.approx(2**17))


def test_copies_are_freed_batch_by_batch(monkeypatch):
    monkeypatch.setattr(batch, "COPY_BYTES", 1000)
    tensors = [normal(200, seed=seed)[::2] for seed in range(7)]
    copies, records = [], cpu.records

    def watched(current):
        assert not any(copy() is not None for copy in copies)
        copies.extend(map(weakref.ref, current.tensors))
        return records(current)

    with mock.patch.object(cpu, "records", watched):
        assert_records_match(measure_records(tensors), tensors)
    assert len(list(batch.batches(tensors))) == 4


def test_gapless_tensors_are_not_copied():
    x = torch.ones(2, 3, 4, 5)
    tensors = [
        x[1],
        x.permute(3, 1, 0, 2),
        x.to(memory_format=torch.channels_last),
        x.expand(7, 2, 3, 4, 5),
        x.cfloat(),
    ]
    (only,) = batch.batches(tensors)
    assert only.table[::3] == [tensor.data_ptr() for tensor in tensors]
