// Calls Python. A ctypes callback would swallow the KeyboardInterrupt that arrives during a kernel.
#pragma once
#include <stdexcept>

extern "C" {
[[gnu::weak, gnu::visibility("default")]] int PyGILState_Ensure();
[[gnu::weak, gnu::visibility("default")]] void PyGILState_Release(int);
[[gnu::weak, gnu::visibility("default")]] void* PyObject_CallFunction(void*, const char*, ...);
[[gnu::weak, gnu::visibility("default")]] long PyLong_AsLong(void*);
[[gnu::weak, gnu::visibility("default")]] void Py_DecRef(void*);
[[gnu::weak, gnu::visibility("default")]] void PyErr_Fetch(void**, void**, void**);
[[gnu::weak, gnu::visibility("default")]] void PyErr_Restore(void*, void*, void*);
[[gnu::weak, gnu::visibility("default")]] int Py_AddPendingCall(int (*)(void*), void*);
}

namespace offroad {

// The function returns an integer. What it raises is raised again once the extension has returned to Python.
template <class... Arguments>
long call_python(void* function, const char* format, Arguments... arguments) {
  int state = PyGILState_Ensure();
  void* result = PyObject_CallFunction(function, format, arguments...);
  long value = result ? PyLong_AsLong(result) : 0;
  Py_DecRef(result);
  if (!result) {
    static void* error[3];
    PyErr_Fetch(error, error + 1, error + 2);
    Py_AddPendingCall([](void*) { return PyErr_Restore(error[0], error[1], error[2]), -1; }, nullptr);
  }
  PyGILState_Release(state);
  if (!result) throw std::runtime_error("offroad: a CUDA extension was interrupted");
  return value;
}

}  // namespace offroad
