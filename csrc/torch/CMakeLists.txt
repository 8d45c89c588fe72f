# Torch's own CMake package is not used: it overrides the CUDA architectures and flags, and it
# fails for a CUDA build of torch on a machine without nvcc.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(_C MODULE WITH_SOABI
  aten.cpp autograd.cpp call.cpp checks.cpp entry.cpp lora.cpp module.cpp ops.cpp schedule.cpp)
set(libraries c10 torch_cpu torch_python)
if(LOWRANK_CUDA)
  target_sources(_C PRIVATE cuda.cpp problem.cpp)
  target_compile_definitions(_C PRIVATE LOWRANK_CUDA)
  target_link_libraries(_C PRIVATE lowrank_kernels)
  list(APPEND libraries c10_cuda torch_cuda)
endif()
# conda keeps torch's headers and libraries in the environment's prefix, not in the package.
set(places "${LOWRANK_TORCH_ROOT}" "${LOWRANK_TORCH_ROOT}/../../../..")
foreach(name IN LISTS libraries)
  find_library(${name}_file ${name} PATHS ${places} PATH_SUFFIXES lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_link_libraries(_C PRIVATE ${${name}_file})
endforeach()
find_path(headers ATen/core/Tensor.h PATHS ${places} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE REQUIRED)
# It must be the pybind11 that torch was built with.
find_path(pybind11_headers pybind11/pybind11.h PATHS ${places} "${LOWRANK_TORCH_ROOT}/../pybind11"
  PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE REQUIRED)

target_link_libraries(_C PRIVATE lowrank_plan)
target_include_directories(_C SYSTEM PRIVATE ${headers} ${headers}/torch/csrc/api/include ${pybind11_headers})
target_compile_definitions(_C PRIVATE _GLIBCXX_USE_CXX11_ABI=${LOWRANK_TORCH_CXX11_ABI})
target_compile_options(_C PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
# The static CUDA runtime must not answer for torch's, or the other way round.
target_link_options(_C PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
# Torch's libraries are loaded before this one, wherever they are installed.
set_target_properties(_C PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  SKIP_BUILD_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY "${LOWRANK_MODULE_DIR}")
