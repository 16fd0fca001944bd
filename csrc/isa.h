// Run-time choice among the kernels compiled for each instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace offroad {

const Kernels& active_kernels();
std::string active_isa();
std::vector<std::string> supported_isas();  // best first
void use_isa(const std::string& name);

}  // namespace offroad
