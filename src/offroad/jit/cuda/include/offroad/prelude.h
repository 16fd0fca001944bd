// CUDA's language and runtime, which nvcc gives to every file.
#pragma once
#include <assert.h>
#include <fenv.h>
#include <float.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// C++20's lerp would clash with the one that many programs define, or win over it. This one yields to any other.
#define lerp offroad_lerp
#include <math.h>
#undef lerp
namespace std {
template <class... Numbers> constexpr auto lerp(Numbers... all) -> decltype(offroad_lerp(all...)) { return offroad_lerp(all...); }
}

#include <algorithm>
#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>

#define __host__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(...) ((void)0)
#define CUDA_VERSION 12040
#define CUDART_VERSION 12040

#include "core.h"
#include "vectors.h"
#include "maths.h"
#include "half.h"
#include "threads.h"
#include "api.h"
#include "launch.h"
