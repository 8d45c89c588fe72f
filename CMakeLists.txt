# The one build description. setup.py and the Makefile pass what they learn from torch.
cmake_minimum_required(VERSION 3.25)
project(lowrank LANGUAGES CXX)

option(LOWRANK_CUDA "Build the kernels" OFF)
option(LOWRANK_KERNELS_ARE_BUILT "Use the kernels' library that is in LOWRANK_MODULE_DIR" OFF)
option(LOWRANK_DEVELOP "Offer the tests and the benchmarks' helpers as the target `develop`" OFF)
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
set(LOWRANK_WARNINGS -Wall -Wextra -Wno-missing-field-initializers)

if(LOWRANK_CUDA)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  find_package(Threads REQUIRED)
endif()

if(LOWRANK_CUDA AND LOWRANK_KERNELS_ARE_BUILT)
  add_library(lowrank_kernels SHARED IMPORTED)
  set_target_properties(lowrank_kernels PROPERTIES
    IMPORTED_LOCATION "${LOWRANK_MODULE_DIR}/liblowrank_kernels.so")
elseif(LOWRANK_CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
  # Debian 12 has CMake 3.25.1, the last not to know this flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  # A new family needs no line here.
  file(GLOB_RECURSE LOWRANK_HOST_SOURCES CONFIGURE_DEPENDS csrc/lowrank/*.cpp)
  file(GLOB_RECURSE LOWRANK_KERNEL_SOURCES CONFIGURE_DEPENDS csrc/lowrank/kernels/*.cu)

  add_library(lowrank_host OBJECT ${LOWRANK_HOST_SOURCES})
  target_include_directories(lowrank_host PUBLIC csrc)
  target_include_directories(lowrank_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(lowrank_host PRIVATE ${LOWRANK_WARNINGS})
  target_link_libraries(lowrank_host PUBLIC Threads::Threads)
  set_target_properties(lowrank_host PROPERTIES CXX_VISIBILITY_PRESET hidden)

  add_library(lowrank_device OBJECT ${LOWRANK_KERNEL_SOURCES} csrc/lowrank/runtime/empty_kernel.cu)
  target_compile_options(lowrank_device PRIVATE --expt-relaxed-constexpr --threads=0 -Xfatbin=-compress-all
    $<$<BOOL:${LOWRANK_DEVELOP}>:-Xptxas=--warn-on-spills>)
  # A runtime of our own works beside any that torch brings, and has its own last error.
  target_link_libraries(lowrank_device PUBLIC lowrank_host CUDA::cudart_static)
  set_target_properties(lowrank_device PROPERTIES CUDA_VISIBILITY_PRESET hidden)

  # It exports only api.h. Its static CUDA runtime must not answer for torch's, or the other way round.
  add_library(lowrank_kernels SHARED)
  target_link_libraries(lowrank_kernels PRIVATE lowrank_host lowrank_device)
  target_link_options(lowrank_kernels PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  set_target_properties(lowrank_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${LOWRANK_MODULE_DIR}")
endif()

if(LOWRANK_TORCH_ROOT)
  add_subdirectory(csrc)
endif()
if(LOWRANK_DEVELOP)
  enable_testing()
  add_custom_target(develop)
  if(LOWRANK_CUDA)
    add_subdirectory(tests/cpp EXCLUDE_FROM_ALL)
    add_subdirectory(benchmarks EXCLUDE_FROM_ALL)
  endif()
endif()
