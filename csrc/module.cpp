#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "isa.h"
#include "tensor.h"
#include "threads.h"

namespace offroad {

namespace attention { nb::object call(Fields fields, int threads); }
namespace conv1d { nb::object call(Fields fields, int threads); }
namespace delta_rule {
nb::object call(Fields fields, int threads);
nb::object prepare(Fields fields, int threads);
}  // namespace delta_rule
namespace linear { nb::object call(Fields fields, int threads); }
namespace norm { nb::object call(Fields fields, int threads); }
namespace snake_conv { nb::object call(Fields fields, int threads); }
namespace ssm { nb::object call(Fields fields, int threads); }

namespace {

// An op returns its results, or, with nothing written, None for an invalid call or its reason for declining.
template <nb::object (*Op)(Fields, int)>
nb::object run(nb::tuple call, int threads, bool grad_enabled) {
  try {
    return Op(Fields(call, grad_enabled), threads);
  } catch (const Declined& declined) {
    return nb::str(declined.reason);
  } catch (const Invalid&) {
    return nb::none();
  }
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("attach_torch", attach_torch, nb::arg("torch"), nb::arg("exchange_api").none());
  module.def("allocate_large_with", allocate_large_with);
  module.def("borrow_openmp", borrow_openmp);
  module.def("supported_isas", supported_isas);
  module.def("active_isa", active_isa);
  module.def("use_isa", use_isa);
  module.def("has_bf16_products", has_bf16_products);
  module.def("allow_bf16_products", allow_bf16_products);
  module.def("declines", declines);
  module.def("attention", run<attention::call>);
  module.def("conv1d", run<conv1d::call>);
  module.def("delta_rule", run<delta_rule::call>);
  module.def("delta_rule_prepare", run<delta_rule::prepare>);
  module.def("linear", run<linear::call>);
  module.def("norm", run<norm::call>);
  module.def("snake_conv", run<snake_conv::call>);
  module.def("ssm", run<ssm::call>);
}

}  // namespace offroad
