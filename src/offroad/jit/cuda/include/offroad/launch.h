// What `kernel<<<...>>>(...)` becomes, and cudaLaunchKernel.
#pragma once

namespace offroad {

template <class Closure>
void run_closure(const char* name, dim3 grid, dim3 block, size_t shared_bytes, const Closure& closure) {
  auto body = [](const void* given) __attribute__((flatten)) { (*static_cast<const Closure*>(given))(); };
  if (!run({name, grid, block, shared_bytes, body, &closure, sizeof closure})) last_error = cudaErrorInvalidConfiguration;
}

// `call` names the kernel, so that its template arguments are deduced as they are in CUDA.
template <class Call>
struct Launcher {
  const char* name;
  Call call;
  dim3 grid, block;
  size_t shared_bytes;

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    auto pass = [arguments...](const Call& call) { call(arguments...); };
    struct Closure {
      [[no_unique_address]] Call call;  // the runtime could take its padding for a pointer
      decltype(pass) with_arguments;
      void operator()() const { with_arguments(call); }
    };
    run_closure(name, grid, block, shared_bytes, Closure{call, pass});
  }
};

template <class Call>
Launcher<Call> launcher(const char* name, Call call, dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t = nullptr) {
  return {name, call, grid, block, shared_bytes};
}

template <class... Parameters, size_t... i>
void spread(const Launcher<void (*)(Parameters...)>& launcher, void** arguments, std::index_sequence<i...>) {
  launcher(*static_cast<Parameters*>(arguments[i])...);
}

template <class... Parameters>
auto known(const char* name, void (*kernel)(Parameters...)) {
  auto launch = [](const char* name, const void* address, dim3 grid, dim3 block, size_t shared_bytes, void** arguments) {
    spread(launcher(name, (void (*)(Parameters...))address, grid, block, shared_bytes), arguments, std::index_sequence_for<Parameters...>());
  };
  indirect((const void*)kernel) = {name, launch};
  return kernel;
}
template <class Other>
Other&& known(const char*, Other&& other) requires(!std::is_function_v<std::remove_pointer_t<std::decay_t<Other>>>) {
  return std::forward<Other>(other);
}

// A kernel may use a tensor's memory once the host has asked for its address. torch.h says what a tensor is.
template <class T>
struct Pointed {
  static void admit(const T&, bool) {}
};
template <class T>
constexpr T&& pointed(T&& object) {
  if (!__builtin_is_constant_evaluated()) Pointed<std::remove_cvref_t<T>>::admit(object, !std::is_lvalue_reference_v<T>);
  return std::forward<T>(object);
}

}  // namespace offroad

inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes = 0, cudaStream_t = nullptr) {
  offroad::Indirect found = offroad::indirect(kernel);
  if (!found.launch) offroad::fail("cudaLaunchKernel was given an address that was not made by casting a kernel to void*");
  found.launch(found.name, kernel, grid, block, shared_bytes, arguments);
  return grid.x && grid.y && grid.z && block.x && block.y && block.z ? cudaSuccess : cudaErrorInvalidConfiguration;
}
template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments, size_t shared_bytes = 0, cudaStream_t = nullptr) {
  return cudaLaunchKernel((const void*)offroad::known("given to cudaLaunchKernel", kernel), grid, block, arguments, shared_bytes);
}

// With one queue, a launch that may start before the last one ends need not. Other attributes do not compile.
enum cudaLaunchAttributeID { cudaLaunchAttributeIgnore = 0, cudaLaunchAttributeProgrammaticStreamSerialization = 6 };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
  return [&](Parameters... values) {
    void* addresses[] = {(void*)&values..., nullptr};
    return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, addresses, config->dynamicSmemBytes);
  }(arguments...);
}
