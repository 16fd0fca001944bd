#include "tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace offroad {
namespace {

// The parts of the DLPack 1.x ABI that are used here.
struct DLTensor {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct ExchangeApi {
  uint32_t major, minor;
  void *previous, *allocate, *export_managed, *import_managed;
  int (*describe)(void* object, DLTensor* out);
};
constexpr int32_t kDLCpu = 1;

struct TypeRow {
  DType dtype;
  uint8_t code, bits;
  const char* name;
  nb::handle object;
};
TypeRow types[] = {  // in DType's order
    {DType::f32, 2, 32, "float32", {}}, {DType::bf16, 4, 16, "bfloat16", {}},
    {DType::f16, 2, 16, "float16", {}}, {DType::f8, 10, 8, "float8_e4m3fn", {}},
    {DType::i8, 0, 8, "int8", {}},      {DType::i16, 0, 16, "int16", {}},
    {DType::i32, 0, 32, "int32", {}},   {DType::i64, 0, 64, "int64", {}},
    {DType::boolean, 6, 8, "bool", {}},
};

// These references are held for the life of the process.
const ExchangeApi* exchange = nullptr;
nb::handle tensor_type, parameter_type, empty_like, has_storage, name_requires_grad, name_is_neg, name_new_empty, keyword_dtype;
nb::handle large_allocator;
nb::handle is_lazy_copy;  // null if torch has no way to read such a tensor without completing the copy
constexpr double kLargeBytes = 4 << 20, kMostItems = 1e13;

enum class Storage { readable, elsewhere, opaque };

Storage describe_by_dlpack(nb::handle object, Tensor& tensor) {
  DLTensor view;
  if (exchange->describe(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return object.attr("is_cpu").is(Py_True) ? Storage::opaque : Storage::elsewhere;
  }
  if (view.device_type != kDLCpu) return Storage::elsewhere;
  if (view.rank > Tensor::kMaxRank) return Storage::opaque;
  for (const TypeRow& type : types)
    if (type.code == view.code && type.bits == view.bits) tensor.dtype = type.dtype;
  tensor.data = view.data ? static_cast<char*>(view.data) + view.byte_offset : nullptr;
  tensor.rank = view.rank;
  for (int i = 0; i < view.rank; ++i) {
    tensor.shape[i] = view.shape[i];
    tensor.stride[i] = view.strides[i] * size_of(tensor.dtype);
  }
  return Storage::readable;
}

Storage describe_by_attributes(nb::handle object, Tensor& tensor, const char* pointer) try {
  if (!object.attr("is_cpu").is(Py_True)) return Storage::elsewhere;
  const nb::object shape = object.attr("shape"), strides = object.attr("stride")(), dtype = object.attr("dtype");
  if (nb::len(shape) > Tensor::kMaxRank) return Storage::opaque;
  for (const TypeRow& type : types)
    if (dtype.is(type.object)) tensor.dtype = type.dtype;
  tensor.data = reinterpret_cast<char*>(nb::cast<uintptr_t>(object.attr(pointer)()));
  tensor.rank = int(nb::len(shape));
  for (int i = 0; i < tensor.rank; ++i) {
    tensor.shape[i] = nb::cast<Index>(shape[i]);
    tensor.stride[i] = nb::cast<Index>(strides[i]) * size_of(tensor.dtype);
  }
  return Storage::readable;
} catch (const nb::python_error&) {
  return Storage::opaque;
}

// The Offer that is open on this thread.
struct Open {
  PyObject* results = nullptr;
  Familiar* familiar = nullptr;
  Py_ssize_t next_result = 0;
  size_t next_tensor = 0;
  bool has_found_lazy_copy = false;
};
thread_local Open offer;

bool shares_until_written(nb::handle object) {
  if (!is_lazy_copy || (offer.familiar && !offer.familiar->expects_lazy_copies)) return false;
  const nb::object answer = nb::steal(PyObject_CallOneArg(is_lazy_copy.ptr(), object.ptr()));
  if (!answer) PyErr_Clear();  // it has no storage
  offer.has_found_lazy_copy |= answer.is(Py_True);
  return answer.is(Py_True);
}

// torch takes any ordinary pointer to be for writing, and first gives a lazy copy memory of its own.
Storage describe(nb::handle object, Tensor& tensor, bool read_only = false) {
  tensor.object = object;
  tensor.is_lazy_copy = read_only && shares_until_written(object);
  const Storage storage = tensor.is_lazy_copy ? describe_by_attributes(object, tensor, "const_data_ptr")
                          : exchange          ? describe_by_dlpack(object, tensor)
                                              : describe_by_attributes(object, tensor, "data_ptr");
  if (storage != Storage::readable) return storage;
  if (std::count(tensor.shape, tensor.shape + tensor.rank, 0) == 0)
    return tensor.data ? Storage::readable : Storage::opaque;
  // An empty tensor may have a null pointer. Give it one that is safe to do arithmetic on.
  static char nothing;
  tensor.data = &nothing;
  std::fill_n(tensor.stride, tensor.rank, 0);
  return Storage::readable;
}

bool is_plain(nb::handle object) { return object.type().is(tensor_type) || object.type().is(parameter_type); }

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// The pointer is then only the view's offset. Asking torch is slow, and real addresses are seldom so low.
bool is_freed(nb::handle object, const Tensor& tensor) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data);
  return address < uintptr_t(1) << 40 &&
         address == nb::cast<uintptr_t>(object.attr("storage_offset")()) * size_of(tensor.dtype);
}

// From its first byte to past its last.
std::pair<uintptr_t, uintptr_t> extent(const Tensor& tensor) {
  uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data), end = first + size_of(tensor.dtype);
  for (int i = 0; i < tensor.rank; ++i) {
    if (tensor.shape[i] == 0) return {0, 0};
    end += uintptr_t(tensor.shape[i] - 1) * tensor.stride[i];
  }
  return {first, end};
}

// Describes a tensor, and says why raw pointers cannot serve it, if so.
const char* why_declined(nb::handle object, Tensor& tensor, bool grad_enabled, bool read_only) {
  if (!is_plain(object)) return "an input is a tensor subclass";
  const Storage storage = describe(object, tensor, read_only);
  if (storage == Storage::elsewhere) return "an input is not on the CPU";
  if (storage == Storage::opaque) return "an input has no plain strided storage";
  if (tensor.dtype == DType::other) return "an input has a dtype that the kernels lack";
  double items = 1;
  for (int i = 0; i < tensor.rank; ++i) items *= tensor.shape[i] > INT32_MAX ? kMostItems : tensor.shape[i];
  if (items >= kMostItems) return "an input is too large";
  if (is_freed(object, tensor)) return "an input's storage has been freed";
  if (checked(PyObject_CallMethodNoArgs(object.ptr(), name_is_neg.ptr())).is(Py_True))
    return "an input is a lazily negated view";
  return grad_enabled && nb::getattr(object, name_requires_grad).is(Py_True) ? "an input needs gradients" : nullptr;
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()));
}

// A large result is fresh from the system, and faulting it in 4 KiB at a time can cost more than filling it.
void ask_for_huge_pages([[maybe_unused]] const Tensor& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(fresh.data), bytes = fresh.shape[0] * fresh.stride[0];
  const uintptr_t first = round_up(start, kHuge), last = (start + bytes) / kHuge * kHuge;
  if (bytes >= 2 * kHuge) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// As why_declined, but it asks torch no more than it must.
const char* recall(nb::handle object, Tensor& tensor, bool grad_enabled, bool read_only) {
  if (!offer.familiar) return why_declined(object, tensor, grad_enabled, read_only);
  Familiar& familiar = *offer.familiar;
  const size_t place = offer.next_tensor++;
  if (place < familiar.tensors.size() && familiar.tensors[place].object.is(object)) {
    tensor = familiar.tensors[place];
    if (familiar.is_fixed(tensor)) return nullptr;
    const char* const before = tensor.data;
    if (describe(object, tensor, read_only) == Storage::readable && tensor.data == before) return nullptr;
  }
  if (const char* reason = why_declined(object, tensor, grad_enabled, read_only)) return reason;
  if (place >= familiar.tensors.size()) {
    familiar.tensors.resize(place + 1);
    if (!familiar.is_fixed(tensor)) familiar.records.emplace_back(object);
  }
  familiar.tensors[place] = tensor;
  return nullptr;
}

bool take_offer(Tensor& result, DType dtype, const Index* shape, int rank) {
  if (!offer.results || offer.next_result >= PyTuple_GET_SIZE(offer.results)) return false;
  const nb::handle object = PyTuple_GET_ITEM(offer.results, offer.next_result++);
  if (object.is_none() || recall(object, result, false, false) || result.dtype != dtype) return false;
  if (!std::equal(shape, shape + rank, result.shape, result.shape + result.rank)) return false;
  Index bytes = size_of(dtype);
  for (int i = rank - 1; i >= 0; bytes *= shape[i--])
    if (std::exchange(result.stride[i], bytes) != bytes && shape[i] > 1) return false;
  return true;
}

}  // namespace

Records::Records(nb::handle tensor) : object_(reinterpret_cast<const char*>(tensor.ptr())) {
  const auto address = [](nb::handle of) { return reinterpret_cast<const char*>(nb::cast<uintptr_t>(of.attr("_cdata"))); };
  tensor_ = address(tensor);
  if (has_storage(tensor).is(Py_True)) storage_ = address(tensor.attr("untyped_storage")());
}

void Records::fetch() const {
  for (int byte : {0, 24}) __builtin_prefetch(object_ + byte);
  for (int byte : {0, 64, 128, 175}) __builtin_prefetch(tensor_ + byte);
  if (storage_)
    for (int byte : {16, 80}) __builtin_prefetch(storage_ + byte);
}

void Familiar::fetch() const {
  const char* first = reinterpret_cast<const char*>(tensors.data());
  for (size_t byte = 0; byte < tensors.size() * sizeof(Tensor); byte += 64) __builtin_prefetch(first + byte);
  for (const Records& each : records) each.fetch();
}

Offer::Offer(nb::handle tensors, Familiar& familiar) { offer = {tensors.ptr(), &familiar}; }

Offer::~Offer() {
  offer.familiar->expects_lazy_copies = offer.has_found_lazy_copy;
  offer = {};
}

bool Tensor::is(DType type, Shape expected) const {
  return *this && dtype == type && std::equal(shape, shape + rank, expected.begin(), expected.end());
}

bool Tensor::is_expanded() const {
  if (std::count(shape, shape + rank, 0)) return false;
  for (int i = 0; i < rank; ++i)
    if (shape[i] > 1 && stride[i] == 0) return true;
  return false;
}

bool Tensor::is_contiguous() const {
  Index expected = size_of(dtype);
  for (int i = rank - 1; i >= 0; expected *= shape[i--])
    if (stride[i] != expected) return false;
  return true;
}

Index Tensor::integer(Index i, Index j) const {
  const char* item = data + i * stride[0] + (rank > 1 ? j * stride[1] : 0);
  const auto as = [item](auto value) {
    std::memcpy(&value, item, sizeof value);
    return Index(value);
  };
  return dtype == DType::i32 ? as(int32_t{}) : dtype == DType::i64 ? as(int64_t{}) : as(uint8_t{});
}

Matrix Tensor::matrix() const {
  if (!*this) return {};
  return {data, rank == 2 ? stride[0] : 0, stride[rank - 1], dtype};
}

Operand Tensor::operand() const {
  if (!*this) return {};
  return {data, rank == 4 ? stride[0] : 0, stride[rank - 3], stride[rank - 2], stride[rank - 1], dtype};
}

void Tensor::clear() const { std::memset(data, 0, shape[0] * stride[0]); }

Range span(const Tensor& cu_seqlens, Index b, Index total) {
  const Range range{cu_seqlens.integer(b), cu_seqlens.integer(b + 1)};
  require(0 <= range.begin && range.begin <= range.end && range.end <= total);
  return range;
}

Tensor allocate(nb::object& owner, const Tensor& like, DType dtype, const Index* shape, int rank) {
  if (Tensor result; take_offer(result, dtype, shape, rank)) return owner = nb::borrow(result.object), result;
  double bytes = size_of(dtype);
  for (int i = 0; i < rank; ++i) bytes *= shape[i];
  const bool is_large = bytes >= kLargeBytes && large_allocator;
  if (!is_large && dtype == like.dtype && std::equal(shape, shape + rank, like.shape, like.shape + like.rank) &&
      like.is_contiguous()) {
    owner = empty_like(like.object);  // cheaper: it has no sizes to parse
  } else {
    const nb::object sizes = checked(PyTuple_New(rank));
    for (int i = 0; i < rank; ++i) PyTuple_SET_ITEM(sizes.ptr(), i, nb::int_(shape[i]).release().ptr());
    PyObject* arguments[] = {like.object.ptr(), sizes.ptr(), types[int(dtype)].object.ptr()};
    owner = checked(is_large ? PyObject_Vectorcall(large_allocator.ptr(), arguments, 3, nullptr)
                             : PyObject_VectorcallMethod(name_new_empty.ptr(), arguments, 2,
                                                         dtype == like.dtype ? nullptr : keyword_dtype.ptr()));
  }
  Tensor result;
  // A torch function mode could hand back anything.
  if (!is_plain(owner) || describe(owner, result) != Storage::readable || result.dtype != dtype ||
      !std::equal(shape, shape + rank, result.shape, result.shape + result.rank))
    throw std::runtime_error("torch did not return the plain CPU tensor that was asked for");
  if (rank > 0) ask_for_huge_pages(result);
  return result;
}

nb::handle Fields::next() {
  if (position_ >= call_.size()) throw std::logic_error("the native module is out of date: reinstall offroad");
  return PyTuple_GET_ITEM(call_.ptr(), position_++);
}

bool Fields::skip_none() {
  if (next().is_none()) return true;
  --position_;
  return false;
}

Index Fields::integer() {
  int overflow = 0;
  const Index value = PyLong_AsLongLongAndOverflow(next().ptr(), &overflow);
  if (value == -1 && PyErr_Occurred()) throw nb::python_error();
  return overflow == 0 ? value : overflow > 0 ? INT64_MAX : INT64_MIN;
}

DType Fields::dtype() {
  const nb::handle object = next();
  for (const TypeRow& type : types)
    if (object.is(type.object)) return type.dtype;
  return DType::other;
}

Tensor Fields::read(bool read_only) {
  Tensor tensor;
  const nb::handle object = next();
  if (object.is_none()) return tensor;
  if (known_ != known_end_ && known_->object.is(object)) return *known_++;
  require(is_tensor(object));
  if (const char* reason = recall(object, tensor, grad_enabled_, read_only)) throw Declined{reason};
  return tensor;
}

void attach_torch(nb::handle torch, nb::handle exchange_api) {
  const auto keep = [](nb::object object) { return object.release(); };
  const auto intern = [](const char* name) { return checked(PyUnicode_InternFromString(name)).release(); };
  tensor_type = keep(torch.attr("Tensor"));
  parameter_type = keep(torch.attr("nn").attr("Parameter"));
  empty_like = keep(torch.attr("empty_like"));
  has_storage = keep(torch.attr("_C").attr("_has_storage"));
  name_requires_grad = intern("requires_grad");
  name_is_neg = intern("is_neg");
  name_new_empty = intern("new_empty");
  keyword_dtype = keep(nb::make_tuple(intern("dtype")));
  for (TypeRow& type : types) type.object = keep(torch.attr(type.name));
  if (nb::hasattr(tensor_type, "const_data_ptr")) is_lazy_copy = keep(torch.attr("_C").attr("_is_cow_tensor"));

  exchange = nullptr;
  if (PyCapsule_IsValid(exchange_api.ptr(), "dlpack_exchange_api")) {
    const auto* api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(exchange_api.ptr(), "dlpack_exchange_api"));
    if (api->major == 1 && api->describe) exchange = api;
  }
}

void allocate_large_with(nb::object function) { large_allocator = function.release(); }

uint64_t overlapping(nb::tuple call, nb::tuple written) {
  const auto is_readable = [](nb::handle object, Tensor& tensor) {
    return is_plain(object) && describe(object, tensor) == Storage::readable && tensor.dtype != DType::other;
  };
  uint64_t fields = 0;
  for (nb::handle target : written) {
    Tensor changed;
    if (!is_readable(target, changed)) continue;
    const auto [first, end] = extent(changed);
    for (size_t i = 0; i < call.size(); ++i) {
      Tensor input;
      if (!is_readable(PyTuple_GET_ITEM(call.ptr(), i), input)) continue;
      const auto [input_first, input_end] = extent(input);
      fields |= uint64_t(input_first < end && first < input_end) << i;
    }
  }
  return fields;
}

bool Described::read(nb::tuple call, bool grad_enabled) {
  for (nb::handle field : call) {
    if (field.is_none() || !is_tensor(field)) continue;
    if (end_ == std::end(tensors_) || why_declined(field, *end_++, grad_enabled, false)) return false;
  }
  return true;
}

bool Described::is_apart(nb::handle written) const {
  const Tensor* changed = std::find_if(begin(), end(), [&](const Tensor& x) { return x.object.is(written); });
  if (changed == end()) return false;
  const auto bytes = extent(*changed);
  return std::all_of(begin(), end(), [&](const Tensor& other) {
    const auto [first, last] = extent(other);
    return &other == changed || first >= bytes.second || bytes.first >= last;
  });
}

const char* declines(nb::tuple call, bool grad_enabled) {
  for (nb::handle field : call) {
    Tensor tensor;
    if (const char* reason = is_tensor(field) ? why_declined(field, tensor, grad_enabled, true) : nullptr)
      return reason;
  }
  return nullptr;
}

}  // namespace offroad
