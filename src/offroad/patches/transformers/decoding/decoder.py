"""Takes each decode step of one `generate`: replays it, records it, or leaves it to the model."""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from offroad.base import report
from offroad.ops._modes import is_watched
from offroad.patches.transformers.decoding import fitness, lookahead, mirror, recording
from offroad.patches.transformers.decoding.recording import Inputs, Recording
from offroad.speedups import steps
from offroad.speedups.steps import purity
from offroad.speedups.steps.trace import Unfit
from offroad.speedups.steps.watch import Watch
from offroad.speedups.weights.tensor import Weight

_LIBRARIES = frozenset({"transformers", "peft", "einops", "kernels", "huggingface_hub", "numpy", "packaging"})
_ATTRIBUTE = "_offroad_steps"
_TOKEN = "_offroad_token"  # stands for all the inputs of a step that `prepare` has found regular
_LEAST_TOKENS, _LEAST_ROOM, _MOST_KEPT, _MOST_MISMATCHES = 8, 128, 4, 3
# In decode steps: a model that keeps needing new recordings runs out of credit, and earns it back slowly.
_RECORDING_COST, _MOST_CREDIT, _EAGER_CREDIT = 16, 96, 0.1


@dataclass(eq=False)
class _Entry:
    form: Any
    capacity: int
    watch: Watch
    outcome: Recording | str  # or why there is none


class _Library:
    """A model's recordings. They hold its weights, so they lie in the model, and are dropped as it goes."""

    def __init__(self, model: Any) -> None:
        self.entries = entries = list[_Entry]()
        self.owner = weakref.ref(model, lambda _: entries.clear())
        self.credit, self.mismatches = float(_MOST_CREDIT), 0
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        return tuple, ()  # a copy of the model starts without any


def _explain(model: Any, why: str) -> None:
    name = type(model).__name__
    report.event(
        f"steps.{name}.eager", "skipped", f"Decode steps of {name} were not replayed: {why}", report.SLOW
    )


def _obstacle(model: Any, config: Any) -> str | None:
    if not getattr(model, "_can_compile_fullgraph", False):
        return "transformers does not list it as fit for a static cache"
    if config.disable_compile or config.compile_config is not None:
        return "the generation config has its own say on compiling"
    if not config.use_cache:
        return "it runs without a cache"
    return None


def decoder_for(model: Any, config: Any, prompt: int, caller: FrameType) -> "Decoder | None":
    tokens = (config.max_length or sys.maxsize) - prompt
    if not steps.is_on() or tokens < _LEAST_TOKENS or not hasattr(model, "get_compiled_call"):
        return None
    if why := _obstacle(model, config):
        _explain(model, why)
        return None
    library = vars(model).get(_ATTRIBUTE)
    if not isinstance(library, _Library) or library.owner() is not model:
        library = vars(model)[_ATTRIBUTE] = _Library(model)
    is_shown = fitness.may_show_cache(model, caller)
    return Decoder(model, library, tokens, is_shown) if library.lock.acquire(blocking=False) else None


def _is_observed() -> bool:
    is_traced = sys.getprofile() is not None or sys.gettrace() is not None
    return is_traced or is_watched() or torch.is_grad_enabled() or torch._C._autograd._profiler_enabled()


def _watch(model: Any, library: _Library, cache: Any) -> Watch:
    # A program's own file may be named `kernels`.
    is_theirs = hasattr(sys.modules.get("kernels"), "kernelize")
    watch = Watch(
        model, _LIBRARIES if is_theirs else _LIBRARIES - {"kernels"}, library, mirror.classes(cache)
    )
    for weight in model.parameters():
        # A rounded weight follows a write to the tensor that it was made from, which only an eager step notices.
        if isinstance(weight, Weight) and (source := weight.store.source) and source.floats() is not None:
            watch.poll(source.is_written)
    return watch


class Decoder:
    def __init__(self, model: Any, library: _Library, tokens: int, is_shown: bool) -> None:
        self.model, self._library, self._tokens_left, self._is_shown = model, library, tokens, is_shown
        self._is_eager = False
        self._active: Recording | None = None
        self._form: Any = None
        self._cache: Any = None
        self._lookahead: lookahead.Lookahead | None = None

    def stop(self) -> None:
        try:
            self._detach()
        finally:
            self._library.lock.release()

    def prepare(self, original: Callable[..., Any], sequences: Any, arguments: dict[str, Any]) -> Any:
        """In place of `prepare_inputs_for_generation`."""
        active, ahead = self._active, self._lookahead
        if active is None or active.mirror.is_read or arguments.get("cache") is not self._cache:
            return original(self.model, sequences, **arguments)
        if ahead is not None:
            is_same = ahead.has_given(arguments) and recording.precision() == self._form[-1]
            if is_same and not _is_observed() and self._can_go_on(active):
                return {_TOKEN: sequences[:, -1:]}
            ahead.hand_over(arguments)
        prepared = original(self.model, sequences, **arguments)
        is_regular = lookahead.is_regular(prepared, sequences, arguments)
        self._lookahead = lookahead.Lookahead() if is_regular else None
        return prepared

    def update(self, original: Callable[..., Any], outputs: Any, arguments: Any, **options: Any) -> Any:
        """In place of `_update_model_kwargs_for_generation`."""

        def extend(count: int) -> Any:
            return original(self.model, outputs, dict(arguments), **options, num_new_tokens=count)

        if self._lookahead is not None and arguments.get("cache") is self._cache:
            if self._lookahead.advance(arguments, extend):
                return arguments
            self._lookahead = None
        return original(self.model, outputs, arguments, **options)

    def __call__(self, **given: Any) -> Any:
        self._tokens_left -= 1
        if _TOKEN in given:
            assert self._active and self._lookahead
            return self._count(self._active.run_on(given[_TOKEN], self._lookahead.position, self._cache))
        if self._is_eager or _is_observed():
            self._detach()
            if not self._is_eager:
                _explain(self.model, "a profiler, a debugger or a mode was watching")
            return self.model(**given)
        inputs = Inputs(self.model, given)
        is_same = inputs.cache is self._cache and inputs.form == self._form
        if self._active is not None and not (is_same and self._can_go_on(self._active)):
            self._detach()
        if self._active is None:
            try:
                if inputs.count == 1 and (first := self._start(inputs, given)) is not None:
                    return first
            except Unfit as fault:  # nothing has run
                self._give_up(str(fault))
        return self.model(**given) if self._active is None else self._count(self._active.run(inputs))

    @staticmethod
    def _can_go_on(active: Recording) -> bool:
        return (
            active.fits(active.mirror.length)
            and active.mirror.is_attached()
            and not active.watch.has_changed(is_midway=True)
        )

    def _count(self, returned: Any) -> Any:
        self._library.credit = min(self._library.credit + 1, _MOST_CREDIT)
        report.count(("decode_step", "native", "cpu"))
        return returned

    def _detach(self) -> None:
        active, self._active, self._cache, self._lookahead = self._active, None, None, None
        if active is not None:
            active.mirror.detach()
            if active.mirror.is_spent:
                entries = self._library.entries
                entries[:] = [entry for entry in entries if entry.outcome is not active]

    def _attach(self, found: Recording, inputs: Inputs, source: Any) -> None:
        self._active, self._form, self._cache = found, inputs.form, inputs.cache
        is_read = self._is_shown or fitness.may_read_cache(self.model, inputs.cache)
        found.mirror.attach(inputs.cache, source, is_read)

    def _give_up(self, why: str) -> None:
        self._is_eager = True
        _explain(self.model, why)

    def _start(self, inputs: Inputs, given: dict[str, Any]) -> Any:
        """Finds a recording or makes one. Returns the step's result if it had to run it."""
        library, cache = self._library, mirror.signature(inputs.cache)
        inputs.check(self.model)
        fitness.check_methods(inputs.cache)
        form, length = (inputs.form, cache), mirror.length(inputs.cache) or 0
        capacity = max(1 << (length + min(self._tokens_left + 1, _LEAST_ROOM)).bit_length(), 2 * _LEAST_ROOM)
        library.entries[:] = [entry for entry in library.entries if not entry.watch.has_changed()]
        for entry in (entry for entry in library.entries if entry.form == form):
            if isinstance(entry.outcome, str):
                if entry.capacity <= capacity:
                    raise Unfit(entry.outcome)
            elif entry.outcome.fits(length):
                return self._attach(entry.outcome, inputs, inputs.cache)
        if library.credit < _RECORDING_COST:
            library.credit += _EAGER_CREDIT
            return _explain(self.model, "its shapes or its attributes changed too often")

        watch = _watch(self.model, library, inputs.cache)
        library.credit -= _RECORDING_COST
        before = mirror.duplicate(inputs.cache)
        eager, fault = purity.observe(lambda: self.model(**given), watch)
        outcome = fault or self._record(inputs, capacity, watch, before, eager)
        if outcome is None:
            return eager
        found, returned = outcome if isinstance(outcome, tuple) else (outcome, eager)
        library.entries[:] = [*library.entries[1 - _MOST_KEPT :], _Entry(form, capacity, watch, found)]
        if isinstance(found, str):
            self._give_up(found)
        return returned

    def _record(
        self, inputs: Inputs, capacity: int, watch: Watch, before: Any, eager: Any
    ) -> tuple[Recording, Any] | str | None:
        """A recording and its first result; or why there is none; or None, to try again at the next step."""
        cache = inputs.cache
        try:
            # All this works on copies, so a failure leaves the eager step's results as they are.
            found = Recording(self.model, inputs, capacity, watch)
            found.mirror.attach(before, before)
            inputs.cache = before
            replayed = found.run(inputs)
            is_right = eager["cache"] is cache and recording.agree(
                recording.results(replayed), recording.results(eager), self.model.dtype
            )
        except Unfit as fault:
            return str(fault)
        except Exception as error:
            return f"recording one raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        finally:
            inputs.cache = cache
        found.mirror.detach()
        if not is_right:  # rounding can send a token to another expert
            self._library.mismatches += 1
            return (
                "a replay disagreed with the eager step"
                if self._library.mismatches >= _MOST_MISMATCHES
                else None
            )
        # The replay's results are the ones kept, so that a later call repeats this one's bits.
        self._library.mismatches = 0
        self._attach(found, inputs, before)
        replayed["cache"] = cache
        name, program = type(self.model).__name__, found.program
        sentence = (
            f"Decode steps of {name} were replayed from C++, where torch ran {program.left_to_torch} of their "
            f"{program.operators} operators"
        )
        report.event(f"steps.{name}", "applied", sentence, report.REPLACED)
        return found, replayed
