// Compares Python containers with what they held before. A model has thousands, and they are read at every step.
#include <algorithm>
#include <vector>

#include "steps/bind.h"

namespace offroad::steps {
namespace {

// Code that sets an attribute to an equal number or string has changed nothing.
bool is_same(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (!a || Py_TYPE(a) != Py_TYPE(b) || !(PyLong_CheckExact(a) || PyFloat_CheckExact(a) || PyUnicode_CheckExact(a))) return false;
  return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

// It borrows its objects from the list that it is made from, which its owner keeps where the collector sees it.
class Snapshot {
 public:
  // An entry is a tuple: (dict, *keys and values), (list or set, *items), or (dict, name, value, None) for one name alone.
  // The value for a name that must stay absent is the dict itself.
  explicit Snapshot(nb::list entries) {
    for (nb::handle entry : entries) {
      PyObject** items = PySequence_Fast_ITEMS(entry.ptr());
      const Py_ssize_t count = PyTuple_GET_SIZE(entry.ptr()) - 1;
      entries_.push_back({items[0], uint32_t(count), bool(PyDict_Check(items[0])), version_of(items[0])});
      items_.insert(items_.end(), items + 1, items + 1 + count);
    }
  }

  // The place of the first entry that has changed, or -1.
  Index first_change() const {
    PyObject* const* held = items_.data();
    for (size_t i = 0; i < entries_.size(); held += entries_[i++].count) {
      if (i + 16 < entries_.size()) __builtin_prefetch(entries_[i + 16].container);
      if (!holds(entries_[i], held)) return Index(i);
    }
    return -1;
  }

 private:
  struct Entry {
    PyObject* container;
    uint32_t count;
    bool is_dict;
    uint64_t version;
  };

  // Up to 3.11, every change to a dict gives it a new number. Zero stands for none.
  static uint64_t version_of([[maybe_unused]] PyObject* container) {
#if PY_VERSION_HEX < 0x030c0000
    if (PyDict_Check(container)) return reinterpret_cast<PyDictObject*>(container)->ma_version_tag;
#endif
    return 0;
  }

  static bool holds(const Entry& entry, PyObject* const* held) {
    PyObject* container = entry.container;
    if (!entry.is_dict && PySet_Check(container)) {
      if (PySet_GET_SIZE(container) != entry.count) return false;
      return std::all_of(held, held + entry.count, [&](PyObject* item) { return PySet_Contains(container, item) == 1; });
    }
    if (!entry.is_dict) {
      if (PyList_GET_SIZE(container) != entry.count) return false;
      for (uint32_t i = 0; i < entry.count; ++i)
        if (!is_same(PyList_GET_ITEM(container, i), held[i])) return false;
      return true;
    }
    if (entry.version && entry.version == version_of(container)) return true;
    if (entry.count == 3) {
      PyObject* value = PyDict_GetItem(container, held[0]);
      return is_same(value ? value : container, held[1]);
    }
    if (2 * PyDict_GET_SIZE(container) != entry.count) return false;
    PyObject *key, *value;
    for (Py_ssize_t position = 0; entry.count && PyDict_Next(container, &position, &key, &value); held += 2)
      if (!is_same(key, held[0]) || !is_same(value, held[1])) return false;
    return true;
  }

  std::vector<Entry> entries_;
  std::vector<PyObject*> items_;
};

// Of the next tensor's dtype, shape and strides, and of the memory that it lies in. Zero unless it is plain.
// Asking whether it is a lazy copy is slow. Not asking completes the copy, which moves the tensor.
uint64_t digest(Fields& in, bool expects_lazy_copies) try {
  const Tensor x = expects_lazy_copies ? in.weights() : in.tensor();
  uint64_t hash = reinterpret_cast<uintptr_t>(x.data) * 32 + int(x.dtype) * 2 + x.is_lazy_copy;
  for (int i = 0; i < x.rank; ++i) hash = (hash * 0x9e3779b97f4a7c15u + x.shape[i]) * 0x9e3779b97f4a7c15u + x.stride[i];
  return hash;
} catch (const Declined&) {
  return 0;
}

nb::bytes layouts(nb::tuple tensors) {
  std::vector<uint64_t> digests(tensors.size());
  Fields in(tensors, false);
  for (uint64_t& each : digests) each = digest(in, true);
  return nb::bytes(digests.data(), digests.size() * sizeof(uint64_t));
}

// The layouts of many tensors that seldom change. It borrows their tuple, as a Snapshot does its list.
class Layouts {
 public:
  explicit Layouts(nb::tuple tensors) : tensors_(tensors) {
    Fields in(tensors, false);
    for (nb::handle tensor : tensors) digests_.push_back(digest(in, true)), records_.emplace_back(tensor);
  }

  bool have_changed(bool expects_lazy_copies) const {
    Fields in(nb::borrow<nb::tuple>(tensors_), false);
    for (size_t i = 0; i < digests_.size(); ++i) {
      if (i + 4 < records_.size()) records_[i + 4].fetch();
      if (digest(in, expects_lazy_copies) != digests_[i]) return true;
    }
    return false;
  }

 private:
  nb::handle tensors_;
  std::vector<uint64_t> digests_;
  std::vector<Records> records_;
};

// Whether each object has the class in the same place of `kinds`.
bool have_types(nb::list objects, nb::list kinds) {
  const size_t count = std::min(objects.size(), kinds.size());
  for (size_t i = 0; i < count; ++i)
    if (reinterpret_cast<PyObject*>(Py_TYPE(PyList_GET_ITEM(objects.ptr(), i))) != PyList_GET_ITEM(kinds.ptr(), i)) return false;
  return true;
}

}  // namespace

void bind_snapshot(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot").def(nb::init<nb::list>()).def("first_change", &Snapshot::first_change);
  nb::class_<Layouts>(module, "Layouts").def(nb::init<nb::tuple>()).def("have_changed", &Layouts::have_changed);
  module.def("layouts", layouts);
  module.def("have_types", have_types);
}

}  // namespace offroad::steps
