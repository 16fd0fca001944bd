// Run-time choice among the kernels compiled for each instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace offroad {

const Kernels& active_kernels();
std::string active_isa();
bool is_intel();
bool streams_through_l2();  // Zen 4 reads memory a third faster when it prefetches to L2 than when to L1
bool has_byte_products();
bool has_bf16_products();
void allow_bf16_products(bool allowed);  // to test and time the kernels as a CPU without them would run
void force_avx_vnni(bool forced);        // to test them as a CPU with it and without AVX-512 would
std::vector<std::string> supported_isas();  // best first
void use_isa(const std::string& name);

}  // namespace offroad
