#include "kernels.h"

namespace offroad::OFFROAD_ISA {

extern const attention::Kernels attention_kernels;

extern const Kernels kernels = {attention_kernels};

}  // namespace offroad::OFFROAD_ISA
