# The kernels' own sources as plain C++. This folder's headers are found before the real ones.
set_source_files_properties(${LOWRANK_KERNEL_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(lowrank_emulator OBJECT emulator.cpp tensor_map.cpp ${LOWRANK_KERNEL_SOURCES})
target_include_directories(lowrank_emulator BEFORE PRIVATE .)
# The fortified longjmp refuses to change stacks.
target_compile_options(lowrank_emulator PRIVATE -O1 -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-psabi)
target_link_libraries(lowrank_emulator PUBLIC lowrank_host)
set_target_properties(lowrank_emulator PROPERTIES CXX_VISIBILITY_PRESET hidden)

# With this library preloaded in place of the real one, CPU tensors take the GPU's routes.
add_library(lowrank_emulated_kernels SHARED)
target_link_libraries(lowrank_emulated_kernels PRIVATE lowrank_emulator lowrank_host)
set_target_properties(lowrank_emulated_kernels PROPERTIES
  OUTPUT_NAME lowrank_kernels LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/emulated")
add_dependencies(develop lowrank_emulated_kernels)
