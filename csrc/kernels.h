// The kernels of one instruction set.
#pragma once

#include "attention/problem.h"

namespace offroad {

struct Kernels {
  const attention::Kernels& attention;
};

}  // namespace offroad
