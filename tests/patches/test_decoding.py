"""`generate` with its decode steps replayed, against the same call with torch's own operators."""

import array
import collections
import copy
import functools
import gc
import pickle
import threading
import types
import warnings
import weakref
from contextlib import contextmanager

import pytest
import torch
import transformers
from patches.decoding_models import CONFIGS, build, prompts
from torch.testing import assert_close
from transformers import cache_utils, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import offroad
from offroad.base import report
from offroad.patches.transformers.decoding import recording
from offroad.speedups.steps import purity
from offroad.speedups.steps.trace import Unfit
from offroad.speedups.steps.watch import Watch
from offroad.speedups.weights.store import Store
from offroad.speedups.weights.tensor import Weight

TOKENS = 12
OPTIONS = {
    "max_new_tokens": TOKENS,
    "do_sample": False,
    "return_dict_in_generate": True,
    "output_logits": True,
}
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


@pytest.fixture(scope="module", autouse=True)
def _without_speedups():
    with warnings.catch_warnings(action="ignore"):  # that transformers is already imported
        offroad.install(fast_linear=False)
    yield
    offroad.uninstall()


@contextmanager
def speedups():
    report.forget("steps")
    offroad.install(fast_linear=True)
    try:
        yield
    finally:
        offroad.install(fast_linear=False)


def why_eager():
    return " ".join(row["reason"] for row in offroad.report()["patches"] if row["target"].endswith(".eager"))


def replays(calls):
    return calls().get(("decode_step", "native"), 0)


def held(cache):
    layers = getattr(cache, "self_attention_cache", cache).layers
    names = ("keys", "values", "conv_states", "recurrent_states", "cumulative_length")
    return [{name: getattr(layer, name, None) for name in names} for layer in layers]


def same(got, want):
    assert torch.equal(got.sequences, want.sequences)
    assert_close(got.logits, want.logits, **CLOSE)
    assert [type(layer) for layer in getattr(got.cache, "layers", ())] == list(
        map(type, getattr(want.cache, "layers", ()))
    )
    assert_close(held(got.cache), held(want.cache), **CLOSE)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_same_tokens_logits_and_cache(name, calls):
    model = build(name, attention="eager" if name == "gemma2" else None)
    batches = prompts(5), prompts(9, 3)
    want = [model.generate(**batch, **OPTIONS) for batch in batches]
    with speedups():
        got = [model.generate(**batch, **OPTIONS) for batch in (*batches, batches[0])]
        assert replays(calls) == 3 * (TOKENS - 1) - 2, why_eager()  # a recording's own step is not counted
    for each, expected in zip(got, want, strict=False):
        same(each, expected)
    assert_close(got[2].logits, got[0].logits, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_flash_attention(name, calls):
    want = build(name, attention="eager").generate(**prompts(9, 3), **OPTIONS)
    with speedups():
        got = build(name, attention="flash_attention_2").generate(**prompts(9, 3), **OPTIONS)
        assert replays(calls) == TOKENS - 2, why_eager()
    assert torch.equal(got.sequences, want.sequences)
    assert_close(got.logits, want.logits, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype, calls):
    model = build("llama", dtype)
    with speedups():
        got = model.generate(**prompts(9, 3), **OPTIONS)
    assert replays(calls) == TOKENS - 2
    mask = torch.cat([prompts(9, 3)["attention_mask"], torch.ones(2, TOKENS, dtype=torch.long)], 1)
    want = model.float()(got.sequences, mask, (mask.cumsum(1) - 1).clamp(0)).logits[:, 8:-1]
    assert (torch.stack(got.logits, 1) - want).norm() < 4 * torch.finfo(dtype).eps * want.norm()


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append(None)


def test_sampling_streaming_gaps_and_a_cache_that_outgrows_its_room(calls):
    model, batch = build("mistral", num_hidden_layers=1, sliding_window=40), prompts(100, 90)
    batch["attention_mask"][1, 95] = 0

    def talk():
        torch.manual_seed(3)
        options = OPTIONS | {
            "do_sample": True,
            "top_k": 5,
            "max_new_tokens": 170,
            "output_hidden_states": True,
        }
        cache, streamer = transformers.DynamicCache(config=model.config), Streamer()
        first = model.generate(**batch, **options, cache=cache, streamer=streamer)
        mask = torch.cat([batch["attention_mask"], torch.ones(2, 170, dtype=torch.long)], 1)
        assert first.cache is cache
        return (
            first.hidden_states[1:],
            streamer,
            model.generate(first.sequences, attention_mask=mask, cache=cache, **OPTIONS),
        )

    want = talk()
    with speedups():
        got = talk()
        assert replays(calls) == 169 + TOKENS - 1 - 3, why_eager()
    assert_close(got[0], want[0], **CLOSE)
    assert got[1] == want[1]
    same(got[2], want[2])


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "mamba2"])
def test_positions_and_masks_over_many_steps(name, calls):
    def talk():
        def interfere(ids, scores):
            step = ids.shape[1] - 100
            if step == 70:  # the steps in between are eager, and are shown what `generate` holds
                hooks.append(model.register_forward_pre_hook(look, with_kwargs=True))
            if step == 30:
                ids[:, -1] = 5
            return scores

        def look(_, args, kwargs):
            seen.append({key: x.view(-1).clone() for key, x in kwargs.items() if isinstance(x, torch.Tensor)})

        seen, hooks, model = [], [], build(name)
        options = OPTIONS | {"max_new_tokens": 170}
        plain = model.generate(**prompts(100, 90), **options)
        return plain, model.generate(**prompts(80, 100), **options, logits_processor=[interfere]), seen

    want = talk()
    with speedups():
        got = talk()
        assert replays(calls) >= 167 + 70, why_eager()
    same(got[0], want[0])
    same(got[1], want[1])
    assert_close(got[2], want[2])


@pytest.mark.parametrize("method", ["prepare_inputs_for_generation", "_update_model_kwargs_for_generation"])
def test_the_program_takes_over_the_positions_inside_a_call(method):
    def talk():
        def take_over(ids, scores):
            def shifted(*args, **kwargs):
                made = original(*args, **kwargs)
                return made | {"position_ids": made["position_ids"] + 3}

            if ids.shape[1] == 10:
                original = getattr(model, method)
                setattr(model, method, shifted)
            return scores

        model = build("llama")
        return model.generate(**prompts(5, 3), **OPTIONS, logits_processor=[take_over])

    want = talk()
    with speedups():
        same(talk(), want)


def test_steady_steps_are_not_prepared_one_by_one(monkeypatch):
    prepared, original = [], recording.Inputs.__init__
    monkeypatch.setattr(recording.Inputs, "__init__", lambda *args: prepared.append(original(*args)))
    with speedups():
        build("llama").generate(**prompts(5, 3), **OPTIONS)
    assert len(prepared) == 2


@pytest.mark.parametrize(
    "way", ["_sample", "_prefill", "a hook that leaves", "a later hook", "get_compiled_call"]
)
def test_the_program_gets_hold_of_what_generate_keeps(way):
    def talk():
        class Model(transformers.LlamaForCausalLM):
            pass

        def sample(self, *args, **kwargs):
            held["cache"] = kwargs["cache"]
            return super(Model, self)._sample(*args, **kwargs)

        def prefill(self, ids, config, arguments, **options):
            held["arguments"] = arguments
            return super(Model, self)._prefill(ids, config, arguments, **options)

        def compiled(self, config):
            step = super(Model, self).get_compiled_call(config)
            return lambda input_ids, **rest: step(input_ids=input_ids, **rest)

        def once(_, args, out):
            held["cache"] = out.cache
            hook.remove()

        def mask_once(_, args, kwargs):
            if not held.setdefault("masked", False):
                kwargs["attention_mask"][:, 2:7], held["masked"] = 0, True

        def edit(ids, scores):
            if ids.shape[1] == 14 and "arguments" in held:
                held["arguments"]["attention_mask"][:, 2:7] = 0
            if ids.shape[1] == 14 and way == "a later hook":
                model.register_forward_pre_hook(mask_once, with_kwargs=True)
            for layer in held["cache"].layers if ids.shape[1] == 14 and "cache" in held else ():
                layer.values = layer.values * 0.1
            return scores

        held, model = {}, build("llama")
        model.__class__ = Model
        if method := {"_sample": sample, "_prefill": prefill, "get_compiled_call": compiled}.get(way):
            setattr(Model, way, method)
        if way == "a hook that leaves":
            hook = model.register_forward_hook(once)
        return model.generate(**prompts(9, 8), **OPTIONS, logits_processor=[edit])

    want = talk()
    with speedups():
        same(talk(), want)


def test_ctrl_c_as_a_recording_takes_over_the_cache(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = build("llama")
    with speedups():
        want = model.generate(**prompts(5), **OPTIONS)
        (entry,) = model._offroad_steps.entries
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(entry.outcome.mirror, "_place", types.SimpleNamespace(fill_=interrupt))
            model.generate(**prompts(5), **OPTIONS)
        same(model.generate(**prompts(5), **OPTIONS), want)


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.active = base, ["a"]
        self.up = torch.nn.ParameterDict({name: torch.randn(64, 64) * 0.2 for name in "ab"})

    def forward(self, x):
        return self.base(x) + sum(x @ self.up[name] for name in self.active) * STRENGTH["value"]


STRENGTH = {"value": 1.0}


def mlp(model):
    return model.model.layers[0].mlp


def sharper(*args, scaling, **kwargs):
    return sdpa_attention_forward(*args, scaling=scaling * 3, **kwargs)


def doubled_values(self, keys, values, *args, update=cache_utils.Cache.update, **kwargs):
    return update(self, keys, values * 2, *args, **kwargs)


CHANGES = {
    "a weight in place": lambda m, _: mlp(m).up_proj.weight.data.mul_(3),
    "a weight's data": lambda m, _: setattr(mlp(m).up_proj.weight, "data", mlp(m).up_proj.weight.data * 3),
    "a parameter": lambda m, _: setattr(
        mlp(m).up_proj, "weight", torch.nn.Parameter(mlp(m).gate_proj.weight * 3)
    ),
    "a module": lambda m, _: setattr(mlp(m), "act_fn", torch.nn.Tanh()),
    "a number": lambda m, _: setattr(m.model.layers[0].self_attn, "scaling", 2.0),
    "the config": lambda m, _: setattr(m.model.norm, "variance_epsilon", 5.0),
    "a hook": lambda m, _: mlp(m).register_forward_hook(lambda _, __, out: out * 3),
    "an adapter": lambda m, _: m.model.layers[1].mlp.active.__setitem__(0, "b"),
    "a global": lambda _, patch: patch.setitem(STRENGTH, "value", -1.0),
    "a method": lambda m, patch: patch.setattr(type(mlp(m)), "forward", lambda self, x: x),
    "a function": lambda _, patch: patch.setattr(
        transformers.models.llama.modeling_llama, "rotate_half", torch.neg
    ),
    "a registered function": lambda _, patch: patch.setitem(
        transformers.AttentionInterface._global_mapping, "sdpa", sharper
    ),
    "a method of the cache": lambda _, patch: patch.setattr(cache_utils.Cache, "update", doubled_values),
}


@pytest.mark.parametrize("at", [0, 5], ids=["between calls", "inside a call"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_never_missed(change, at, calls):
    def run():
        model = build("llama")
        model.model.layers[1].mlp = Adapted(model.model.layers[1].mlp)
        before = model.generate(**prompts(4), **OPTIONS)
        with pytest.MonkeyPatch.context() as patch:

            def processor(ids, scores):
                if ids.shape[1] == 3 + at:
                    CHANGES[change](model, patch)
                return scores

            if not at:
                CHANGES[change](model, patch)
            return before, model.generate(**prompts(4), **OPTIONS, logits_processor=[processor])

    want = run()
    assert not torch.allclose(want[0].logits[-1], want[1].logits[-1], **CLOSE)
    with speedups():
        got = run()
    assert replays(calls) >= TOKENS - 2 + max(at - 1, 0)
    same(got[1], want[1])


class Slotted:
    __slots__ = ("value",)


class Settings:
    value = 1.0


class OtherSettings:
    value = 3.0


class Marked(torch.nn.Parameter):
    pass


@functools.wraps(torch.nn.Identity.forward)
def wrapped(x, by=1.0):
    return x * by


@functools.lru_cache(1)
def remembered():
    return Settings()


class Scaled(torch.nn.Identity):
    _factor = 1.0

    def __init__(self):
        super().__init__()
        self.slotted, self.settings, self.queue = Slotted(), Settings(), collections.deque([1.0])
        self.slotted.value, self.namespace = 1.0, types.ModuleType("settings")
        self.namespace.value, self.times = 1.0, functools.partial(torch.mul, other=1.0)
        self.lookup = (table := {"value": 1.0}).get
        HIDDEN[:] = [table, Settings(), {"value": 1.0}]
        self.weak, self.proxy = weakref.ref(HIDDEN[1]), types.MappingProxyType(HIDDEN[2])
        remembered()
        self.local, self.wrapped = threading.local(), wrapped
        self.plain, self.marked, self.wide = torch.ones(2), Marked(torch.ones(2)), torch.ones(2).double()

    def forward(self, x, by=1.0):
        held = self.slotted.value * self.settings.value * self.namespace.value * self.queue[0]
        held *= remembered().value * getattr(self.namespace, "extra", 1.0)
        return self.times(x) * (held * self.lookup("value") * self._factor * by)


HIDDEN = []
INDIRECT_CHANGES = {
    "a slot": lambda m, patch: patch.setattr(m.slotted, "value", 3.0),
    "a class's attribute": lambda _, patch: patch.setattr(Settings, "value", 3.0),
    "a private one": lambda _, patch: patch.setattr(Scaled, "_factor", 3.0),
    "an object's class": lambda m, _: setattr(m.settings, "__class__", OtherSettings),
    "a module's class": lambda m, _: setattr(m, "__class__", torch.nn.Identity),
    "a deque": lambda m, _: m.queue.appendleft(3.0),
    "a partial": lambda m, _: m.times.keywords.update(other=3.0),
    "a namespace": lambda m, _: setattr(m.namespace, "value", 3.0),
    "a method's object": lambda *_: HIDDEN[0].update(value=3.0),
    "a weak reference's object": lambda *_: setattr(HIDDEN[1], "value", 3.0),
    "a proxy's table": lambda *_: HIDDEN[2].update(value=3.0),
    "a tensor's attribute": lambda m, _: setattr(m.plain, "value", 3.0),
    "a tensor's method": lambda _, patch: patch.setattr(torch.Tensor, "norm", torch.sum),
    "a subclass's data": lambda m, _: setattr(m.marked, "data", m.marked.data * 3),
    "a float64 tensor's data": lambda m, _: setattr(m.wide, "data", m.wide * 3),
    "a list in a library's class": lambda _, __: torch.nn.Identity.shared.append(3.0),
    "a wrapper's default": lambda _, patch: patch.setattr(wrapped, "__defaults__", (3.0,)),
    "a remembered result": lambda _, patch: patch.setattr(remembered(), "value", 3.0),
    "a name that was absent": lambda m, _: setattr(m.namespace, "extra", 3.0),
    "a default": lambda _, patch: patch.setattr(Scaled.forward, "__defaults__", (3.0,)),
    "a function's code": lambda _, patch: patch.setattr(
        Scaled.forward, "__code__", (lambda _, x: x).__code__
    ),
}


@pytest.mark.parametrize("change", INDIRECT_CHANGES)
def test_a_change_outside_any_dict_of_the_model_is_seen(change, monkeypatch):
    monkeypatch.setattr(torch.nn.Identity, "shared", [], raising=False)
    watch = Watch(module := Scaled(), frozenset(), None)
    assert purity.observe(functools.partial(module, torch.ones(2)), watch)[1] is None
    assert not watch.has_changed()
    INDIRECT_CHANGES[change](module, monkeypatch)
    assert watch.has_changed()


def test_another_thread_has_other_local_values():
    watch, seen = Watch(module := Scaled(), frozenset(), None), []
    thread = threading.Thread(target=lambda: seen.append(watch.has_changed()))
    thread.start()
    thread.join()
    assert seen == [True] and not watch.has_changed() and module


@pytest.mark.parametrize("make", [lambda: array.array("f", [1]), lambda: weakref.proxy(Settings())])
def test_what_cannot_be_watched_is_refused(make):
    module = torch.nn.Identity()
    vars(module)["held"] = make()
    with pytest.raises(Unfit, match="cannot be watched"):
        Watch(module, frozenset(), None)


def forgetful_update(self, keys, values, *args, update=cache_utils.DynamicLayer.update, **kwargs):
    keys, values = update(self, keys, values, *args, **kwargs)
    return keys, values * (0.5 if keys.shape[2] > 8 else 1)


def recent_mask(**kwargs):
    return masking_utils.create_causal_mask(
        **kwargs, and_mask_function=masking_utils.sliding_window_overlay(8)
    )


def scaled_by_length(module, q, k, *args, **kwargs):
    return sdpa_attention_forward(module, q * (1 + min(k.shape[2], 300) // 8 % 2), k, *args, **kwargs)


class CountingInCache(transformers.LlamaForCausalLM):
    def forward(self, input_ids, cache=None, **kwargs):
        cache.steps = getattr(cache, "steps", 0) + 1
        out = super().forward(input_ids, cache=cache, **kwargs)
        out["logits"] = out.logits * cache.steps
        return out


def short_cache(*_):
    cache = transformers.DynamicCache()
    cache.layers += [cache_utils.DynamicSlidingWindowLayer(8) for _ in range(2)]
    return cache


def unused_window(model, _):
    model.config.sliding_window = 8
    return transformers.DynamicCache()


LATER_DIFFERENCES = {
    "a cache with a window of its own": short_cache,
    "a window that the model ignores": unused_window,
    "a layer's update": lambda _, patch: patch.setattr(cache_utils.DynamicLayer, "update", forgetful_update),
    "a mask": lambda _, patch: patch.setattr(
        transformers.models.llama.modeling_llama, "create_causal_mask", recent_mask
    ),
    "the number of keys": lambda _, patch: patch.setitem(
        ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", scaled_by_length
    ),
    "a count in the cache": lambda m, _: setattr(m, "__class__", CountingInCache),
}


@pytest.mark.parametrize("difference", LATER_DIFFERENCES)
def test_a_step_that_agrees_with_its_replay_only_at_first(difference):
    def run():
        model = build("llama")
        with pytest.MonkeyPatch.context() as patch:
            cache = LATER_DIFFERENCES[difference](model, patch)
            return model.generate(**prompts(4), **OPTIONS, **({} if cache is None else {"cache": cache}))

    want = run()
    with speedups():
        same(run(), want)
        assert why_eager()


class Passing(transformers.MistralForCausalLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None, **kwargs):
        return super().forward(input_ids, attention_mask, position_ids, cache=cache, **kwargs)


def test_a_subclass_that_passes_on_the_mask_and_a_cache_without_a_window_is_replayed(calls):
    model = build("mistral")
    model.__class__ = Passing
    want = model.generate(**prompts(4, 2), **OPTIONS, cache=transformers.DynamicCache())
    with speedups():
        same(model.generate(**prompts(4, 2), **OPTIONS, cache=transformers.DynamicCache()), want)
        assert replays(calls) == TOKENS - 2, why_eager()


def test_a_write_to_what_a_rounded_weight_was_made_from(calls):
    def run():
        model = build("llama")
        source = mlp(model).up_proj.weight.detach()
        (store := Store(source, 8, False)).settle()
        mlp(model).up_proj.weight = torch.nn.Parameter(Weight.of(store))

        def write(ids, scores):
            if ids.shape[1] == 8:
                source.mul_(-2)
            return scores

        return model.generate(**prompts(4), **OPTIONS, logits_processor=[write])

    want = run()
    with speedups():
        same(run(), want)
        assert replays(calls) >= 3, why_eager()


def test_keys_that_the_program_keeps_stay_as_they_were(calls):
    def run():
        cache, kept = transformers.DynamicCache(config=model.config), []

        def keep(_, scores):
            kept.append(cache.layers[0].keys)
            return scores

        model.generate(**prompts(4), **OPTIONS, cache=cache, logits_processor=[keep])
        model.generate(**prompts(6), **OPTIONS)
        return kept

    model = build("llama", num_hidden_layers=1)
    want = run()
    with speedups():
        assert_close(run(), want, **CLOSE)
    assert replays(calls) == 2 * (TOKENS - 2)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_the_program_edits_its_cache_between_steps(name, calls):
    def run():
        cache = transformers.DynamicCache(config=model.config)

        def edit(ids, scores):
            layer = cache.layers[-1]
            if ids.shape[1] == 6:
                layer.values.mul_(2)
            elif ids.shape[1] == 8:
                cache.reorder_cache(torch.tensor([1, 0]))
            elif ids.shape[1] == 10:
                layer.keys.data = layer.keys * 3
            elif ids.shape[1] == 12:
                for state in getattr(cache.layers[0], "conv_states", {}).values():
                    state.data = state + 1
            return scores

        return model.generate(**prompts(4, 4), **OPTIONS, cache=cache, logits_processor=[edit])

    model = build(name)
    want = run()
    with speedups():
        same(run(), want)
    assert replays(calls) >= TOKENS - 3


SEEN = []


class Counting(torch.nn.Identity):
    count = 0

    def forward(self, x):
        self.count += 1
        return x


class Logging(torch.nn.Identity):
    def forward(self, x):
        print("step")
        return x


class Collecting(torch.nn.Identity):
    def forward(self, x):
        SEEN.append(x)
        return x


class Summing(torch.nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x + self.total.add_(0.1)


class Reading(torch.nn.Identity):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x


class Listing(torch.nn.Identity):
    def forward(self, x):
        return x * torch.tensor([x.max()])


class Unseen(torch.nn.Identity):
    def forward(self, x):
        return x * torch.FloatTensor([x.max()])


class Noisy(torch.nn.Identity):
    def forward(self, x):
        return x + torch.randn_like(x)


OBSTACLES = {
    Counting: "changes the model's attributes",
    Logging: "calls print",
    Collecting: "changes",
    Summing: "writes a tensor",
    Reading: "on the host",
    Listing: "on the host",
    Unseen: "disagreed|on the host",
    Noisy: "random numbers",
}


@pytest.mark.parametrize("kind", OBSTACLES)
def test_a_step_that_a_replay_could_not_repeat_stays_eager(kind, calls, capsys):
    def run():
        SEEN.clear()
        model = build("llama")
        model.model.norm = torch.nn.Sequential(model.model.norm, extra := kind())
        out = model.generate(**prompts(4), **OPTIONS)
        return out, (getattr(extra, "count", 0), len(SEEN), capsys.readouterr().out, torch.rand(1))

    want = run()
    with speedups():
        got = run()
        assert any(words in why_eager() for words in OBSTACLES[kind].split("|")), why_eager()
    assert not replays(calls) and got[1] == want[1]
    same(got[0], want[0])


def test_a_model_can_still_be_copied_and_freed(calls):
    model = build("llama")
    with speedups():
        want = model.generate(**prompts(4), **OPTIONS)
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            same(twin.generate(**prompts(4), **OPTIONS), want)
        memory = weakref.ref(model.lm_head.weight.untyped_storage())
        gc.collect()
        del model
        assert memory() is None
    twin.generate(**prompts(4), **OPTIONS)
    assert replays(calls) == 3 * (TOKENS - 2)


@pytest.mark.parametrize("kind", ["offloaded", "offloaded_static"])
def test_an_offloaded_cache_stays_on_the_cpu(kind):
    model = build("llama").cuda()
    got = model.generate(**prompts(4), **OPTIONS, cache_implementation=kind)
    assert_close(got.logits, model.generate(**prompts(4), **OPTIONS).logits, **CLOSE)
