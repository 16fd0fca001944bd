cmake_minimum_required(VERSION 3.18...3.31)
project(offroad LANGUAGES NONE)

option(OFFROAD_SANITIZE "Build with AddressSanitizer and UBSan, and add the 16-lane test kernels" OFF)
set(OFFROAD_SKIP_ISAS "" CACHE STRING "Instruction sets to leave out, other than baseline, for a quicker test build")

install(FILES src/offroad.pth DESTINATION .)

# Without a tool chain the package still installs, and runs on its portable back end.
macro(skip_native reason)
  message(WARNING "offroad: ${reason}, so the native CPU kernels are left out.")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  skip_native("no C++ compiler was found")
endif()
enable_language(CXX)
if(MSVC OR WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang"
   OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9))
  skip_native("the kernels need GCC 9 or later, or Clang, on a Unix")
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  skip_native("Python's headers were not found")
endif()
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(csrc)
if(OFFROAD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

# OpenMP is deliberately not linked: csrc/threads.cpp borrows torch's copy.
nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp csrc/isa.cpp csrc/team.cpp csrc/tensor.cpp csrc/threads.cpp
  csrc/attention/bind.cpp csrc/attention/plan.cpp csrc/conv1d/bind.cpp
  csrc/delta_rule/bind.cpp csrc/delta_rule/prepare.cpp csrc/linear/bind.cpp csrc/norm/bind.cpp
  csrc/snake_conv/bind.cpp csrc/ssm/bind.cpp csrc/attention/masked.cpp
  csrc/sampling/draw.cpp csrc/sampling/filters.cpp
  csrc/steps/program.cpp csrc/steps/ranking.cpp csrc/steps/snapshot.cpp)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE -Wall -Wextra)

nanobind_add_module(_gate NOMINSIZE csrc/gate.cpp)
target_link_libraries(_gate PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(_gate PRIVATE -Wall -Wextra)

# The kernels are compiled once for each instruction set, each in a namespace of its own.
function(add_isa name)
  if(name IN_LIST OFFROAD_SKIP_ISAS)
    return()
  endif()
  add_library(${name} OBJECT csrc/kernels.cpp
    csrc/attention/kernel.cpp csrc/conv1d/kernel.cpp csrc/delta_rule/kernel.cpp
    csrc/linear/kernel.cpp csrc/norm/kernel.cpp csrc/snake_conv/kernel.cpp csrc/ssm/kernel.cpp
    csrc/steps/kernel.cpp)
  string(TOUPPER ${name} upper)
  target_compile_definitions(${name} PRIVATE OFFROAD_ISA=${name} OFFROAD_ISA_${upper})
  target_compile_options(${name} PRIVATE
    $<IF:$<BOOL:${OFFROAD_SANITIZE}>,-O1,-O3> -ffp-contract=fast -fno-math-errno
    -Wall -Wextra -Wno-psabi ${ARGN})
  target_compile_definitions(_native PRIVATE OFFROAD_HAS_${upper})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_isa(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"{vex} vpdpbusd %ymm0, %ymm1, %ymm2\"); }" ASSEMBLES_AVX_VNNI)
  add_isa(avx2 -mavx2 -mfma -mf16c $<$<BOOL:${ASSEMBLES_AVX_VNNI}>:-DOFFROAD_ASSEMBLES_AVX_VNNI>)
  add_isa(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon)
endif()
if(OFFROAD_SANITIZE)
  add_isa(wide)  # AVX-512's lane count and tile shapes, in instructions that any CPU has
endif()

install(TARGETS _native _gate LIBRARY DESTINATION offroad)
