cmake_minimum_required(VERSION 3.18)
project(twinpool LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_cpu NOMINSIZE
  kernels/cpu/aligner.cpp kernels/cpu/dispatch.cpp kernels/cpu/experts.cpp kernels/cpu/mixers.cpp
  kernels/cpu/module.cpp kernels/cpu/program.cpp kernels/cpu/suffixes.cpp kernels/cpu/team.cpp)
# Experts' results are summed here or, on the attention path, in numpy, which fuses nothing.
target_compile_options(_cpu PRIVATE -ffp-contract=off)
target_link_libraries(_cpu PRIVATE Threads::Threads)

# Every instruction set of the architecture is built, whatever CPU builds it; dispatch.cpp picks.
function(add_isa name)
  string(TOUPPER ${name} macro)
  add_library(${name} OBJECT kernels/cpu/isa/isa.cpp)
  target_compile_definitions(${name} PRIVATE ISA=${name} ISA_${macro})
  # A multiply and add that the compiler fused in one tile shape but not in another would make a
  # row depend on its batch.
  target_compile_options(${name} PRIVATE -O3 -Wall -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 takes the undefined vectors in its own AVX-512 header for a fault of ours.
  set(wide -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_isa(avx512 ${wide})
  add_isa(avx512_vnni ${wide} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon_dot -march=armv8.2-a+dotprod)
endif()

install(TARGETS _cpu LIBRARY DESTINATION twinpool/kernels)
