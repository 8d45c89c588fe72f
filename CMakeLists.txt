# The one build description. setup.py and the Makefile pass what they learn from torch.
cmake_minimum_required(VERSION 3.25)
project(lowrank LANGUAGES CXX)

option(LOWRANK_CUDA "Build the kernels" OFF)
option(LOWRANK_DEVELOP "Build the tests and the benchmarks' helpers" OFF)
set(LOWRANK_TORCH_ROOT "" CACHE PATH "The torch package to build the extension for; none if empty")
set(LOWRANK_TORCH_CXX11_ABI 1 CACHE STRING "Its _GLIBCXX_USE_CXX11_ABI")
set(LOWRANK_MODULE_DIR "${CMAKE_BINARY_DIR}" CACHE PATH "Where the extension goes")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_library(lowrank_plan STATIC
  csrc/lowrank/choice.cpp
  csrc/lowrank/cost.cpp
  csrc/lowrank/describe.cpp
  csrc/lowrank/packing.cpp
  csrc/lowrank/plan.cpp
  csrc/lowrank/plan_cache.cpp
  csrc/lowrank/schedule.cpp
  csrc/lowrank/shape.cpp
  csrc/lowrank/tiling.cpp)
target_include_directories(lowrank_plan PUBLIC csrc)
target_compile_options(lowrank_plan PRIVATE -Wall -Wextra -Wno-missing-field-initializers)

if(LOWRANK_CUDA)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.4 REQUIRED)
  set(CMAKE_CUDA_STANDARD 20)
  # Debian 12 has CMake 3.25.1, the last not to know this flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(LOWRANK_KERNELS "${PROJECT_SOURCE_DIR}/csrc/lowrank/kernels/guard.cu")
  foreach(type Float32 BFloat16 Float16 Float64)
    foreach(indexed false true)
      foreach(kind general special)
        set(source "${PROJECT_BINARY_DIR}/instances/${type}_${indexed}_${kind}.cu")
        configure_file(csrc/lowrank/kernels/instances.cu.in "${source}" @ONLY)
        list(APPEND LOWRANK_KERNELS "${source}")
      endforeach()
    endforeach()
  endforeach()
  add_library(lowrank_kernels STATIC csrc/lowrank/launch.cpp ${LOWRANK_KERNELS})
  target_compile_options(lowrank_kernels PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --threads=0>)
  # A runtime of our own works beside any that torch brings, and has its own last error.
  target_link_libraries(lowrank_kernels PUBLIC lowrank_plan CUDA::cudart_static)
endif()

if(LOWRANK_TORCH_ROOT)
  add_subdirectory(csrc/torch)
endif()
if(LOWRANK_DEVELOP)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(benchmarks)
endif()
