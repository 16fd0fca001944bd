// Comes last before a program's own file. The rewriter reads these keywords, so they are macros no longer.
#undef __device__
#undef __forceinline__
#define __restrict__  // other threads write through their own copies of such a pointer
#ifdef OFFROAD_CU
using offroad::max, offroad::min;
#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDA_ARCH__ 800
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 4
#ifdef C10_DEVICE
#undef C10_DEVICE
#undef C10_HOST_DEVICE
#define C10_DEVICE __device__
#define C10_HOST_DEVICE __host__ __device__
#endif
#endif
