#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "isa.h"
#include "natives.h"
#include "steps/bind.h"
#include "tensor.h"
#include "threads.h"

namespace offroad {

namespace attention {
nb::object call(Fields fields, int threads);
nb::object masked(Fields fields, int threads);
}  // namespace attention
namespace conv1d { nb::object call(Fields fields, int threads); }
namespace delta_rule {
nb::object call(Fields fields, int threads);
nb::object prepare(Fields fields, int threads);
}  // namespace delta_rule
namespace linear {
nb::object call(Fields fields, int threads);
nb::object together(Fields fields, int threads);
}  // namespace linear
namespace norm { nb::object call(Fields fields, int threads); }
namespace sampling {
nb::object ascending(Fields fields, int threads);
nb::object check_weights(Fields fields, int threads);
nb::object draw(Fields fields, int threads);
nb::object top_k(Fields fields, int threads);
nb::object top_p(Fields fields, int threads);
}  // namespace sampling
namespace snake_conv { nb::object call(Fields fields, int threads); }
namespace ssm { nb::object call(Fields fields, int threads); }

namespace {

template <nb::object (*Op)(Fields, int)>
nb::object outcome_of(const Fields& fields, int threads) {
  try {
    return Op(fields, threads);
  } catch (const Declined& declined) {
    return nb::str(declined.reason);
  } catch (const Invalid&) {
    return nb::none();
  }
}

template <nb::object (*Op)(Fields, int)>
nb::object run(nb::tuple call, int threads, bool grad_enabled) {
  return outcome_of<Op>(Fields(call, grad_enabled), threads);
}

// Also None if the call may read what it writes.
template <nb::object (*Op)(Fields, int)>
nb::object run_if_apart(nb::tuple call, nb::tuple written, int threads, bool grad_enabled) {
  Described tensors;
  if (!tensors.read(call, grad_enabled)) return nb::none();
  for (nb::handle each : written)
    if (!tensors.is_apart(each)) return nb::none();
  Fields fields(call, grad_enabled);
  fields.reuse(tensors);
  return outcome_of<Op>(fields, threads);
}

const std::pair<const char*, Native> natives[] = {
    {"ascending", run<sampling::ascending>},
    {"attention", run<attention::call>},
    {"check_weights", run<sampling::check_weights>},
    {"conv1d", run<conv1d::call>},
    {"delta_rule", run<delta_rule::call>},
    {"delta_rule_prepare", run<delta_rule::prepare>},
    {"draw", run<sampling::draw>},
    {"linear", run<linear::call>},
    {"linears", run<linear::together>},
    {"masked_attention", run<attention::masked>},
    {"norm", run<norm::call>},
    {"snake_conv", run<snake_conv::call>},
    {"ssm", run<ssm::call>},
    {"top_k", run<sampling::top_k>},
    {"top_p", run<sampling::top_p>},
};

}  // namespace

Native find_native(const std::string& name) {
  for (const auto& [known, native] : natives)
    if (name == known) return native;
  return nullptr;
}

NB_MODULE(_native, module) {
  module.def("attach_torch", attach_torch, nb::arg("torch"), nb::arg("exchange_api").none());
  module.def("allocate_large_with", allocate_large_with);
  module.def("borrow_openmp", borrow_openmp);
  module.def("supported_isas", supported_isas);
  module.def("active_isa", active_isa);
  module.def("use_isa", use_isa);
  module.def("has_bf16_products", has_bf16_products);
  module.def("allow_bf16_products", allow_bf16_products);
  module.def("force_avx_vnni", force_avx_vnni);
  module.def("declines", declines);
  module.def("overlapping", overlapping);
  for (const auto& [name, native] : natives) module.def(name, native);
  module.def("attention_if_apart", run_if_apart<attention::call>);
  module.def("conv1d_if_apart", run_if_apart<conv1d::call>);
  module.def("delta_rule_if_apart", run_if_apart<delta_rule::call>);
  module.def("ssm_if_apart", run_if_apart<ssm::call>);
  steps::bind_program(module);
  steps::bind_snapshot(module);
}

}  // namespace offroad
