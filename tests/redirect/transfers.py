"""Transfers where the device is the CPU, as a hosted program. It prints what became of each check."""

import copy
import gc
import io
import tempfile
import warnings

import numpy as np
import safetensors.torch
import torch
from support.checks import Checks
from torch import nn

check = Checks()
LARGE = 1 << 19  # floats, enough for a lazy copy
CPU = torch.device("cpu")


class Tagged(torch.Tensor):
    pass


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    buffer.seek(0)
    return buffer


def scripted(module):
    return io.BytesIO(torch.jit.trace(module, torch.zeros(module.in_features)).save_to_buffer())


def from_file(load, save=safetensors.torch.save_file, size=4):
    with tempfile.TemporaryDirectory() as folder:
        save({"weight": torch.zeros(1, size)}, path := f"{folder}/file")
        return load(path)


def layer(size):
    made = nn.Linear(size, 1, bias=False).requires_grad_(False)
    made.weight.zero_()
    return made


def assigned(state):
    made = nn.Linear(state["weight"].numel(), 1, bias=False, device="meta").requires_grad_(False)
    made.load_state_dict(state, assign=True)
    return made


def by_default(size):
    with torch.device("cuda"):
        return torch.zeros(size)


def by_default_type(size):
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        return torch.zeros(size)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


def with_buffer(size):
    made = nn.Module()
    made.register_buffer("cache", torch.zeros(size))
    return made


def library(source, **names):
    return eval(source, {"__name__": "accelerate.utils", "torch": torch, **names})


def on_device():
    return torch.zeros(1, device="cuda")


def viewed(tensor):
    tensor.numpy()
    return tensor


# Each gives zeros.
PLACED = {
    "factory": lambda n: torch.zeros(n, device="cuda"),
    "moved": lambda n: torch.zeros(n).cuda(),
    "beside another": lambda n: torch.zeros(n, device=on_device().device),
    "like another": lambda n: torch.zeros_like(torch.ones(n, device="cuda")),
    "new_zeros": lambda n: on_device().new_zeros(n),
    "cast": lambda n: torch.zeros(n, device="cuda", dtype=torch.int8).to(torch.float32),
    "cast by name": lambda n: torch.zeros(n).cuda().half().long().float(),
    "clone": lambda n: torch.zeros(n, device="cuda").clone(),
    "deep copy": lambda n: copy.deepcopy(layer(n).cuda()).weight,
    "deep copy of a buffer": lambda n: copy.deepcopy(with_buffer(n).cuda()).cache,
    "scripted": lambda n: torch.jit.load(scripted(layer(n)), "cuda").weight,
    "view": lambda n: torch.zeros(2, n, device="cuda")[1],
    "default device": by_default,
    "default type": by_default_type,
    "loaded": lambda n: torch.load(saved(torch.zeros(n)), map_location="cuda"),
    "loaded by a function": lambda n: torch.load(saved(torch.zeros(n)), map_location=lambda s, _: s.cuda()),
    "safetensors": lambda n: from_file(lambda p: safetensors.torch.load_file(p, "cuda"), size=n)["weight"],
    "parameter": lambda n: layer(n).cuda().weight,
    "cast parameter": lambda n: layer(n).double().cuda().float().weight,
    "state": lambda n: layer(n).cuda().state_dict()["weight"],
    "mapped weight": lambda n: assigned(from_file(safetensors.torch.load_file, size=n)).cuda().weight,
    "module beside another": lambda n: layer(n).to(on_device().device).weight,
    "buffer": lambda n: with_buffer(n).to("cuda").cache,
    "subclass": lambda n: torch.zeros(n).as_subclass(Tagged).cuda(),
}
COMPUTED = {
    "computed": lambda n: torch.zeros(n, device="cuda") * 2,
    "drawn": lambda n: torch.normal(torch.tensor(0.0), torch.zeros(n, device="cuda")),
    "seen as an array": lambda n: viewed(torch.zeros(n, device="cuda") * 2),
    "placed by a library": lambda n: library("x.to('cpu')", x=torch.zeros(n)),
    "by the name of a device": lambda n: torch.zeros(n, device=on_device().device.type),
    "saved and loaded": lambda n: torch.load(saved(torch.zeros(n, device="cuda"))),
}
RENAMED = {
    "a generator's device": lambda n: torch.zeros(n, device=torch.Generator("cuda").device),
    "a tensor's": lambda n: torch.zeros(n).to(torch.device(on_device().device)),
    "a module's": lambda n: layer(n).to(copy.deepcopy(on_device().device)).weight,
    "a follower's": lambda n: torch.zeros(
        n, device=torch.ones(1, device=torch.Generator("cuda").device).device
    ),
}
TO_HOST = {
    "cpu()": lambda x: x.cpu(),
    "string": lambda x: x.to("cpu"),
    "keywords": lambda x: x.to(dtype=torch.float32, device="cpu", non_blocking=True),
    "torch.device": lambda x: x.to(CPU),
    "a host tensor's device": lambda x: x.to(torch.zeros(1).device),
    "a host tensor": lambda x: x.to(torch.zeros(1)),
    "type_as": lambda x: x.type_as(torch.zeros(1)),
    "type": lambda x: x.type(torch.FloatTensor),
    "type's name": lambda x: x.type("torch.FloatTensor"),
    "numpy": lambda x: torch.from_numpy(x.numpy(force=True)),
    "cpu().numpy()": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "as_tensor": lambda x: torch.as_tensor(x, device="cpu"),
    "asarray": lambda x: torch.asarray(x, device=CPU, requires_grad=False),
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage().cpu()),
    "library": lambda x: library("x.to(torch.device('cpu'))", x=x),
}
HOSTED = {
    "factory": torch.zeros,
    "named": lambda n: torch.zeros(n, device="cpu"),
    "array": lambda n: torch.from_numpy(np.zeros(n, np.float32)),
    "cast array": lambda n: torch.from_numpy(np.zeros(n)).float(),
    "deep copy": lambda n: copy.deepcopy(layer(n)).weight,
    "shared": lambda n: torch.zeros(n).share_memory_(),
    "pinned": lambda n: torch.zeros(n).pin_memory(),
    "mapped": lambda n: from_file(safetensors.torch.load_file, size=n)["weight"],
    "loaded": lambda n: torch.load(saved(torch.zeros(n)), map_location="cpu"),
    "mapped by torch": lambda n: from_file(lambda p: torch.load(p, mmap=True), torch.save, n)["weight"],
    "parameter": lambda n: layer(n).weight,
    "offloaded": lambda n: layer(n).cuda().to("cpu").weight,
    "snapshot": lambda n: (torch.zeros(n, device="cuda") * 2).cpu(),
    "subclass": lambda n: torch.zeros(n).as_subclass(Tagged),
}
NAMING_CUDA = {
    "cuda()": lambda x: x.cuda(),
    "string": lambda x: x.to("cuda:0"),
    "type": lambda x: x.type(torch.cuda.FloatTensor),
    "as_tensor": lambda x: torch.as_tensor(x, device="cuda"),
}
BESIDE = {
    "a tensor's device": lambda x: x.to(on_device().device),
    "a computed tensor's device": lambda x: x.to((on_device() + 1).device),
    "a tensor": lambda x: x.to(on_device()),
    "type_as": lambda x: x.type_as(on_device()),
    "a tensor's type": lambda x: x.type(on_device().type()),
}


def pairs(sources, ways, sizes=(4, LARGE)):
    """A copy's size matters to how it is made, and not to whether, so only the first way is tried large."""
    for source, make in sources.items():
        for index, (way, move) in enumerate(ways.items()):
            for size in sizes[: 1 if index else None]:
                yield (source, way, size), make(size), move


def independent(sources, ways):
    for name, tensor, move in pairs(sources, ways):
        first, second = move(tensor), move(tensor)
        first.add_(1), tensor.add_(2)
        assert [each.flatten()[-1].item() for each in (first, tensor, second)] == [1, 2, 0], name


@check
def a_tensor_moved_to_the_host_is_a_copy():
    independent(PLACED | COMPUTED | RENAMED, TO_HOST)


@check
def a_tensor_moved_to_the_device_is_a_copy():
    independent(HOSTED | {"offloaded": lambda n: torch.zeros(n).cuda().to(CPU)}, NAMING_CUDA | BESIDE)
    independent({"computed": lambda n: torch.zeros(n) * 2}, NAMING_CUDA)
    array = np.zeros(4, np.float32)
    for device in ("cuda", on_device().device):
        torch.as_tensor(array, device=device).add_(1)
    assert not array.any()


@check
def a_tensor_that_is_there_already_stays():
    hosts_ways = {way: move for way, move in TO_HOST.items() if "numpy" not in way}
    for sources, ways in ((PLACED, NAMING_CUDA | BESIDE), (COMPUTED, BESIDE), (HOSTED, hosts_ways)):
        for name, tensor, move in pairs(sources, ways, [4]):
            moved = move(tensor)
            moved.add_(1)
            assert tensor.flatten().tolist() == [1] * 4, name
    offloaded = on_device().to(CPU)
    assert offloaded.to(CPU) is offloaded is offloaded.to(offloaded.device) is offloaded.type_as(offloaded)


@check
def a_write_straight_through_a_transfer_lands():
    cache, host, i = torch.zeros(6, device="cuda") * 2, torch.zeros(1) * 2, 1
    cache.cuda()[0] = 1
    cache.to("cuda")[i : i + 1] = 2
    cache.cuda()[i + 1] += 3
    cache.cuda()[3:][0].fill_(abs(-4))
    cache.to(device="cuda").view(2, 3)[1, i] = 5
    cache.cuda().data.add_(1, alpha=i)
    host.cpu()[0] = 7
    assert cache.tolist() == [2, 3, 4, 5, 6, 1] and host.tolist() == [7]

    def put(cache, values):
        cache = cache.to("cuda")
        for index, value in enumerate(values):
            cache[index] = value
        cache += 1

    put(cache, [8, 9])
    assert cache.tolist() == [9, 10, 5, 6, 7, 2]


@check
def a_transfer_whose_result_is_used_copies():
    host, other, kept = torch.zeros(2) * 2, torch.zeros(2), {}
    kept["a"] = host.cuda()
    kept["b"] = host.cuda().add_(1)
    kept["c"] = [host.cuda()][0]
    kept.update(d=host.cuda())
    kept[key := host.cuda()] = other
    host.add_(5)
    assert [x.tolist() for x in (*map(kept.get, "abcd"), key)] == [[0, 0], [1, 1], [0, 0], [0, 0], [0, 0]]


@check
def a_guess_that_matters_warns_at_its_line():
    def write(tensor):
        moved = tensor.cuda()
        moved += 1
        return moved

    def quiet():
        (torch.zeros(2) * 2).cuda().add_(1).sum()
        host, computed = torch.zeros(2), torch.zeros(2) * 2
        moved, _ = host.cuda(), computed.cuda()
        moved += 1

    with warnings.catch_warnings(record=True) as caught, torch.inference_mode():
        warnings.simplefilter("always")
        quiet()
        assert not caught
        computed = torch.zeros(2, device="cuda") * 2
        write(computed), write(computed)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, write.__code__.co_firstlineno + 1)]


def warned_lines(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [w.lineno - run.__code__.co_firstlineno for w in caught]


@check
def other_guesses_warn_too():
    def beside():
        source = torch.ones(2) * 2
        for _ in range(2):
            moved = source.to(on_device().device)
            moved *= 2
        assert moved.sum() == 16

    def beside_in_inference():
        with torch.inference_mode():
            source = torch.ones(2) * 2
            moved = source.type_as(on_device())
            moved[0] = 1
            assert moved.sum() == 3
            del moved

    def late_in_a_helper():
        for source in [torch.ones(2) * 2 for _ in range(40)] + [on_device() * 2]:
            moved = (lambda x: x.cuda())(source)
        moved.add_(1)

    def weight():
        source = nn.Parameter(on_device() * 2, requires_grad=False)
        moved = source.cuda()
        assert moved.data.add_(1) == 1
        del moved

    def buffer():
        (module := nn.Module()).register_buffer("cache", source := on_device() * 2)
        module.cuda().cache.add_(1)
        del source

    def quiet():
        counts, index, hidden = torch.zeros(2), torch.zeros(1, dtype=torch.long) * 1, torch.ones(2) * 2
        moved = index.to(on_device().device)
        counts[moved] += 1
        del moved
        hidden = hidden.to(on_device().device)
        hidden += 1
        other = (hidden * 2).type_as(on_device())
        other += hidden
        assert other.sum() == 18

    runs = beside, beside_in_inference, late_in_a_helper, weight, buffer, torch.inference_mode()(quiet), quiet
    lines = [warned_lines(run) for run in runs]
    assert lines == [[3], [3], [2], [2], [2], [], []], lines


@check
def an_array_that_was_taken_earlier_stays_with_its_tensor():
    for size in (4, LARGE):
        for view in (torch.Tensor.numpy, np.from_dlpack):
            host = torch.zeros(size)
            array, moved = view(host), host.cuda()
            host += 1
            assert array[0] == 1 and moved[0] == 0
        array = np.zeros((1, size), np.float32)
        assigned({"weight": torch.from_numpy(array)}).cuda().weight.add_(1)
        assert not array.any()


@check
def a_state_stays_behind_when_its_module_moves():
    loaded = (
        lambda n: assigned(torch.load(saved(layer(n).state_dict()))),
        lambda n: assigned(from_file(safetensors.torch.load_file, size=n)),
    )
    for size in (4, LARGE):
        for make in (layer, with_buffer, *loaded):
            model = make(size)
            for move in (nn.Module.cuda, nn.Module.cpu, lambda m: m.to(0), lambda m: m.to(CPU)):
                (before,) = model.state_dict().values()
                value = before.flatten()[0].item()
                (after,) = move(model).state_dict().values()
                after += 1
                assert before.flatten()[0] == value and after.flatten()[0] == value + 1


@check
def a_parameter_that_a_library_places_twice_is_still_one():
    for x in (torch.zeros(2), on_device(), on_device() * 2):
        assert type(library("torch.nn.Parameter(x.to('cpu')).to('cpu')", x=x)) is nn.Parameter


@check
def weights_move_without_a_copy():
    for model in (layer(4), layer(LARGE), assigned(from_file(safetensors.torch.load_file, size=LARGE))):
        model.tied = model.weight
        address = model.weight.data_ptr()
        model.cuda().cpu().to("cuda").to("cpu").to(on_device().device).to(CPU).to(0)
        assert model.weight.data_ptr() == address and model.tied is model.weight


def resident():
    gc.collect()
    return torch.cuda.memory_allocated()


@check
def a_model_that_runs_beside_its_host_copy_takes_no_more_memory():
    model = nn.Sequential(*(nn.Linear(3072, 3072, bias=False) for _ in range(2))).requires_grad_(False)
    x = torch.ones(1, 3072, device="cuda")
    expected, state = model(x), model.state_dict()
    before = resident()
    for _ in range(2):
        assert torch.equal(model.cuda()(x), expected)
        copies = [weight.cpu() for weight in model.parameters()], [w.cuda() for w in state.values()]
        assert resident() - before < 8 << 20
        model.cpu()
    assert torch.equal(copies[0][0], state["0.weight"])


@check
def a_lazy_copy_can_be_resized_and_written_by_a_kernel():
    from causal_conv1d import causal_conv1d_update

    host = torch.zeros(LARGE)
    assert host.cuda().resize_(2 * LARGE).fill_(1).sum() == 2 * LARGE
    moved = host.cuda()
    moved.untyped_storage().resize_(0), moved.untyped_storage().resize_(host.nbytes)
    assert moved.fill_(1).sum() == LARGE and not host.any()
    host = torch.zeros(1, LARGE // 4, 4)
    state, x = host.cuda(), torch.ones(1, LARGE // 4, device="cuda")
    causal_conv1d_update(x, state, torch.ones(LARGE // 4, 4, device="cuda"))
    assert state[..., -1].all() and not host.any()


@check
def gradients_cross():
    for size in (4, LARGE):
        leaf = torch.ones(size, requires_grad=True)
        ((leaf.cuda() * 2).cpu() * 3).cuda().sum().backward()
        assert leaf.grad.unique().tolist() == [6]
    x = torch.ones(3, device="cuda")
    assert torch.func.grad(lambda x: (x.cuda().cpu() * 2).to(x.device).sum())(x).tolist() == [2] * 3
    assert torch.vmap(lambda x: x.cpu().cuda() + torch.zeros_like(x))(x).tolist() == [1] * 3


@check
def tensors_without_plain_memory():
    jagged = torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged, device="cuda")
    assert torch.nested.nested_tensor([torch.ones(2)]).cuda().size(0) == 1
    for tensor in (torch.ones(2).to_sparse().cuda(), jagged):
        snapshot = tensor.cpu()
        tensor.values().mul_(2)
        assert snapshot.values().tolist() == [1, 1] and tensor.to(tensor.device) is tensor


@check
def modes_see_only_the_programs_calls():
    class Log(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, x = [], on_device()
    with Log():
        snapshot = x.to(x.device).cpu()
    assert seen == [torch.Tensor.device.__get__, torch.Tensor.to, torch.Tensor.cpu]
    assert x.add_(1).item() == 1 and snapshot.item() == 0


@check
def compiled_transfers():
    def step(state, other):
        snapshots = state.cpu(), state.to("cpu")
        state.to(other.device).add_(1)
        return snapshots

    for backend in ("eager", "aot_eager"):
        torch.compiler.reset()
        state = torch.zeros(2, device="cuda") * 2
        snapshots = torch.compile(step, fullgraph=True, backend=backend)(state, on_device())
        assert state.tolist() == [1, 1] and [x.tolist() for x in snapshots] == [[0, 0]] * 2, backend


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    check.print_outcomes()
