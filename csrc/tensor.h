// Torch tensors as seen from C++, with no link to torch.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <vector>

#include "types.h"

namespace offroad {

namespace nb = nanobind;

// Thrown, before any write, for a call that breaks the op's rules. Python then words the error.
struct Invalid {};

// Thrown, before any write, for a call that another back end must take.
struct Declined {
  const char* reason;
};

inline void require(bool condition) {
  if (!condition) throw Invalid{};
}

using Shape = std::initializer_list<Index>;

struct Tensor {
  static constexpr int kMaxRank = 6;

  nb::handle object;  // null for an absent argument
  char* data = nullptr;
  DType dtype = DType::other;
  int rank = 0;
  bool is_lazy_copy = false;
  Index shape[kMaxRank], stride[kMaxRank];  // strides in bytes

  explicit operator bool() const { return object.is_valid(); }
  bool is(DType type, Shape expected) const;
  bool absent_or(DType type, Shape expected) const { return !*this || is(type, expected); }
  bool is_float() const { return offroad::is_float(dtype); }
  bool is_integer() const { return dtype == DType::i32 || dtype == DType::i64; }
  bool is_floats(Shape expected) const { return is_float() && is(dtype, expected); }
  bool absent_or_floats(Shape expected) const { return !*this || is_floats(expected); }
  bool absent_or_integers(Shape expected) const { return !*this || (is_integer() && is(dtype, expected)); }
  bool is_contiguous() const;
  bool is_expanded() const;  // several items at one address, so unfit to be written
  Index size(int from_end) const { return shape[rank + from_end]; }

  Index integer(Index i, Index j = 0) const;  // an entry of a 1-D or 2-D integer or bool tensor
  Matrix matrix() const;                      // a 1-D tensor is one row, repeated
  Operand operand() const;                    // from 3 or 4 dimensions
  void clear() const;                         // zeroes a contiguous tensor
};

// Sequence b of cumulative lengths over `total` tokens, checked.
Range span(const Tensor& cu_seqlens, Index b, Index total);

// A new contiguous CPU tensor, which `owner` keeps alive.
Tensor allocate(nb::object& owner, const Tensor& like, DType dtype, const Index* shape, int rank);
inline Tensor allocate(nb::object& owner, const Tensor& like, DType dtype, Shape shape) {
  return allocate(owner, like, dtype, shape.begin(), int(shape.size()));
}

// Where torch keeps its records of a tensor. A step's weights push them out of the cache, and torch would wait for
// each in turn. These addresses are only prefetched, so they may go stale.
struct Records {
  explicit Records(nb::handle tensor);
  void fetch() const;

 private:
  const char *object_, *tensor_, *storage_ = nullptr;
};

// What a call that is made again and again has learnt of its tensors, in the order in which it reads them.
// They are views that nothing else holds, so only their storage can change, and one within `fixed` does not.
struct Familiar {
  const char *fixed_begin = nullptr, *fixed_end = nullptr;
  std::vector<Tensor> tensors;
  std::vector<Records> records;  // of those that are not fixed
  // Asking whether weights are a lazy copy is slow, and not asking only completes the copy.
  bool expects_lazy_copies = true;

  bool is_fixed(const Tensor& x) const { return fixed_begin <= x.data && x.data < fixed_end; }
  void fetch() const;  // best a little before the call
};

// While this lives, `allocate` on this thread hands out these tensors, in order, in place of new ones that they match.
// A kernel allocates its results in the order in which it returns them.
class Offer {
 public:
  Offer(nb::handle tensors, Familiar& familiar);
  ~Offer();
};

// The tensors of a call, in order.
class Described {
 public:
  bool read(nb::tuple call, bool grad_enabled);  // false unless raw pointers can serve them
  bool is_apart(nb::handle written) const;       // whether that one shares no memory with another
  const Tensor* begin() const { return tensors_; }
  const Tensor* end() const { return end_; }

 private:
  Tensor tensors_[16], *end_ = tensors_;
};

// Reads the fields of an op's call tuple, in order.
class Fields {
 public:
  Fields(nb::tuple call, bool grad_enabled) : call_(call), grad_enabled_(grad_enabled) {}
  // It then does not ask torch about the tensors again.
  void reuse(const Described& tensors) { known_ = tensors.begin(), known_end_ = tensors.end(); }
  Tensor tensor() { return read(false); }
  Tensor weights() { return read(true); }  // never written, so it may go on sharing memory with a lazy copy
  Index integer();  // saturates, since callers write "no limit" as any huge number
  bool flag() { return nb::cast<bool>(next()); }
  double real() { return nb::cast<double>(next()); }
  DType dtype();
  bool is_read() const { return position_ == call_.size(); }
  Fields nested() { return {nb::cast<nb::tuple>(next()), grad_enabled_}; }
  bool skip_none();  // true, and moves on, if the next field is None

 private:
  nb::handle next();
  Tensor read(bool read_only);
  nb::tuple call_;
  bool grad_enabled_;
  size_t position_ = 0;
  const Tensor *known_ = nullptr, *known_end_ = nullptr;
};

// `exchange_api` is torch's DLPack capsule, or None to read tensors through their attributes.
void attach_torch(nb::handle torch, nb::handle exchange_api);

// `function(like, shape, dtype)` then gives the results of several megabytes.
void allocate_large_with(nb::object function);

// A bit for each field of the call whose memory may be shared with one of the tensors that it writes.
uint64_t overlapping(nb::tuple call, nb::tuple written);

// Why raw pointers cannot serve this call, or null. An op finds the same as it reads its fields.
const char* declines(nb::tuple call, bool grad_enabled);

}  // namespace offroad
