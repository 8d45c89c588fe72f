# The kernels' own sources as plain C++. This folder's ptx.cuh is found before the real one.
set_source_files_properties(${LOWRANK_KERNELS} PROPERTIES LANGUAGE CXX)
add_library(lowrank_emulator STATIC
  emulator.cpp ${PROJECT_SOURCE_DIR}/csrc/lowrank/launch.cpp ${LOWRANK_KERNELS})
target_include_directories(lowrank_emulator BEFORE PRIVATE .)
target_include_directories(lowrank_emulator SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
# The fortified longjmp refuses to change stacks.
target_compile_options(lowrank_emulator PRIVATE -O1 -fno-strict-aliasing -U_FORTIFY_SOURCE)
target_link_libraries(lowrank_emulator PUBLIC lowrank_plan)
