"""A tensor that has a weight's shape, dtype and values, and keeps them in a `Store`."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from offroad.ops._checks import FLOATS
from offroad.ops._extents import reach
from offroad.ops._modes import hide_from_dynamo
from offroad.speedups.steps.recorder import is_composite
from offroad.speedups.steps.trace import found, mapped, written_by
from offroad.speedups.weights import accounts, products
from offroad.speedups.weights.store import Store, detached, lock

aten = torch.ops.aten

# These do not read what they write, so their result may be rounded as any loaded weight is.
_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
# These ask for an address only to see which weights are tied.
_COMPARING = {"transformers", "accelerate", "huggingface_hub", "peft", "diffusers", "torch", "offroad"}
_data: Any = vars(torch._C.TensorBase)["data"]


class Weight(Tensor):
    store: Store
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: Tensor, requires_grad: bool = True, **_: Any) -> Any:
        """Loaders make a parameter like another by calling its type, at times with its attributes."""
        return torch.nn.Parameter(data, requires_grad)

    @staticmethod
    def of(store: Store, like: Tensor | None = None) -> "Weight":
        """All of the store, or the view of it that has the layout of `like`."""
        layout = {} if like is None else {"strides": like.stride(), "storage_offset": like.storage_offset()}
        shape = store.shape if like is None else like.shape
        weight = Tensor._make_wrapper_subclass(Weight, shape, dtype=store.dtype, device="cpu", **layout)  # type: ignore[arg-type]
        weight.store = store
        # Native code that asks for its address would otherwise read from a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(weight)
        return weight

    def _is_whole(self) -> bool:
        return self.shape == self.store.shape and self.is_contiguous()

    def _floats(self) -> Tensor:
        """A view of the store if that holds floats, and otherwise a copy."""
        values, skipped = self.store.floats(int(self.storage_offset()), reach(self.shape, self.stride()))
        start = values.storage_offset() + self.storage_offset() - skipped
        return values.as_strided(self.shape, self.stride(), start)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (rule := products.RULES.get(op)) is not None and (result := rule(*args, **kwargs)) is not None:
            return result
        if is_composite(op) or op is aten.linear.default:
            return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, Weight):
            if op.is_view or op is aten._unsafe_view.default:
                return first._viewed(op, args[1:], kwargs)
            if (
                op in (aten.clone.default, aten._to_copy.default)
                and (twin := first._copied(**kwargs)) is not None
            ):
                return twin
            if op is aten.copy_.default and first._takes_rows_of(args[1]):
                return first
            if op is aten.set_.source_Tensor and first._takes_store_of(args[1]):
                return first
            if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
                raise NotImplementedError(
                    f"a weight that --weights has rounded cannot change its layout with {op}"
                )
        written = list(found(written_by(op, args, kwargs), Weight))
        # What it reads is taken first, since opening one store rounds another.
        args, kwargs = mapped(
            (args, kwargs), Weight, lambda x: x if any(x is y for y in written) else x._read()
        )
        return _write(op, args, kwargs, written) if written else op(*args, **kwargs)

    def _viewed(self, op: Any, args: Any, kwargs: Any) -> Any:
        with torch._C._DisableTorchDispatch(), torch.inference_mode(self.is_inference()):
            whole = torch.empty(self.store.shape, dtype=self.dtype, device="meta")
            views = op(whole.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
            if all(view.dtype is self.dtype for view in found([views], Tensor)):
                return mapped(views, Tensor, lambda view: Weight.of(self.store, view))
        return op(self._pinned(), *args, **kwargs)

    def _copied(
        self, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any
    ) -> "Weight | None":
        stays = device is None or device.type == "cpu"
        if not (stays and self._is_whole() and (dtype or self.dtype) in FLOATS):
            return None
        return Weight.of(self.store.copied(dtype or self.dtype))

    def _opened(self, op: Any, is_alone: bool) -> Tensor:
        store, overwrites = self.store, op._opname in _OVERWRITING
        # Part of a row, rounded with whatever lay beside it, might lose its precision.
        unit = store.shape[-2:].numel() if store.by_columns else store.shape[-1]
        is_rows = self.is_contiguous() and self.storage_offset() % unit == self.numel() % unit == 0
        # Rounding again would lose a change that is smaller than a step.
        loads = overwrites and is_rows and not store.family.is_read
        store.open(discards=loads and self._is_whole())
        if not (is_alone and (loads or store.is_exact)):  # opening the next store would round this one
            store.keep_whole(accounts.CHANGED)
        return self._floats()

    def _read(self) -> Tensor:
        floats = self._floats()
        self.store.family.is_read |= not self.store.is_exact
        return floats

    def _takes_rows_of(self, source: Any) -> bool:
        ours, theirs = self.store, getattr(source, "store", None)
        if theirs is None:
            return False
        theirs.follow_source()
        if isinstance(theirs.values, Tensor) or ours.why_whole == accounts.PINNED:
            return False
        if not (self._is_whole() and source._is_whole() and self.shape == source.shape):
            return False
        ours.values, ours.by_columns, ours.why_whole, ours.is_exact = (
            theirs.values,
            theirs.by_columns,
            None,
            False,
        )
        theirs.family.is_read |= ours.family.is_read
        ours.family, ours.lent, ours.source = theirs.family, None, None
        return True

    def _takes_store_of(self, source: Tensor) -> bool:
        ours, theirs = ((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device) for x in (self, source))
        if ours != theirs or not (isinstance(source, Weight) or self._is_whole()):
            return False
        self.store = source.store if isinstance(source, Weight) else self._store_for(source)
        return True

    def _store_for(self, value: Tensor) -> Store:
        store = Store(detached(value).contiguous(), self.store.bits, self.store.by_columns)
        store.succeed(self.store)
        return store

    def _pinned(self) -> Tensor:
        """Floats that stay where they are, for a program that reaches memory outside torch's operators."""
        with lock:
            self.store.open()
            self.store.keep_whole(accounts.PINNED)
        return self._floats()

    def _for_caller(self) -> Tensor | None:
        package = str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
        if package in _COMPARING:
            return None
        if package != "safetensors":
            return self._pinned()
        store = self.store
        if store.lent is None:  # it only reads, and the next product drops them
            store.lent = store.floats()[0]
        return store.lent.as_strided(
            self.shape, self.stride(), store.lent.storage_offset() + self.storage_offset()
        )

    def data_ptr(self) -> int:
        floats = self._for_caller()
        offset = int(self.storage_offset()) * self.element_size()
        return self.store.token.data_ptr() + offset if floats is None else floats.data_ptr()

    def untyped_storage(self) -> Any:
        floats = self._for_caller()
        return self.store.token if floats is None else floats.untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        floats = self._for_caller()
        return (self._read().clone() if floats is None else floats).numpy(force=force)

    def storage(self) -> Any:
        floats = self._for_caller()
        return super().storage() if floats is None else floats.storage()

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pinned().__array__(*args, **kwargs)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pinned().__dlpack__(*args, **kwargs)

    def share_memory_(self) -> "Weight":
        self._pinned().share_memory_()
        return self

    def is_shared(self) -> bool:
        return isinstance(self.store.values, Tensor) and self.store.values.is_shared()

    def tolist(self) -> Any:
        return self._read().tolist()

    @property
    def data(self) -> Tensor:
        return _data.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Weight):
            if value.dim() not in (2, 3) or not value.is_cpu or value.dtype not in FLOATS:
                return self._become(value)
            store = self._store_for(value)
            with torch.inference_mode(self.is_inference()):
                value = Weight.of(store)
        _data.__set__(self, value)
        self.store = value.store

    def _become(self, value: Tensor) -> None:
        plain = torch.nn.Parameter(value.detach(), self.requires_grad and value.is_floating_point())
        vars(plain).update({name: x for name, x in vars(self).items() if name not in ("store", "_is_param")})
        torch.utils.swap_tensors(self, plain)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        if id(self.store) not in memo:
            memo[id(self.store)] = self.store.copied(self.dtype)
        twin = Weight.of(memo[id(self.store)], self).requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As plain floats, which load without offroad."""
        floats = self._floats()
        plain = (
            torch.nn.Parameter(floats, self.requires_grad) if getattr(self, "_is_param", False) else floats
        )
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._floats())

    def __format__(self, spec: str) -> str:
        return format(self._floats(), spec)


def _write(op: Any, args: Any, kwargs: Any, written: list[Weight]) -> Any:
    with lock:
        before = {weight.store: dict(vars(weight.store)) for weight in written}
        targets = {id(weight): weight._opened(op, len(before) == 1) for weight in written}
        args, kwargs = mapped((args, kwargs), Weight, lambda x: targets[id(x)])
        try:
            returned = op(*args, **kwargs)
        except BaseException:  # the values may have been discarded, to be overwritten
            for store, fields in before.items():
                vars(store).update(fields)
            raise
    by_target = {id(targets[id(weight)]): weight for weight in written}
    return mapped(returned, Tensor, lambda x: by_target.get(id(x), x))


hide_from_dynamo(Weight.__torch_dispatch__)
