# Torch's own CMake package is not used: it overrides the CUDA architectures and flags, and it
# fails for a CUDA build of torch on a machine without nvcc.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(_C MODULE WITH_SOABI
  aten.cpp autograd.cpp call.cpp checks.cpp entry.cpp module.cpp ops.cpp schedule.cpp)
set(libraries c10 torch_cpu torch_python)
if(LOWRANK_CUDA)
  target_sources(_C PRIVATE cuda.cpp problem.cpp)
  target_compile_definitions(_C PRIVATE LOWRANK_CUDA)
  target_link_libraries(_C PRIVATE lowrank_kernels)
  list(APPEND libraries c10_cuda torch_cuda)
endif()
list(TRANSFORM libraries REPLACE "(.+)" "${LOWRANK_TORCH_ROOT}/lib/lib\\1${CMAKE_SHARED_LIBRARY_SUFFIX}")

target_link_libraries(_C PRIVATE lowrank_plan ${libraries})
target_include_directories(_C SYSTEM PRIVATE
  ${LOWRANK_TORCH_ROOT}/include ${LOWRANK_TORCH_ROOT}/include/torch/csrc/api/include)
target_compile_definitions(_C PRIVATE _GLIBCXX_USE_CXX11_ABI=${LOWRANK_TORCH_CXX11_ABI})
target_compile_options(_C PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
# The static CUDA runtime must not answer for torch's, or the other way round.
target_link_options(_C PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
# Torch's libraries are loaded before this one, wherever they are installed.
set_target_properties(_C PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  SKIP_BUILD_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY "${LOWRANK_MODULE_DIR}")
