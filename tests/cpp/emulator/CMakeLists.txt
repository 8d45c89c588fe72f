# The kernels' own sources as plain C++. This folder's headers are found before the real ones.
# TMA's stores and its copies to several blocks are not emulated.
list(FILTER LOWRANK_KERNEL_SOURCES EXCLUDE REGEX /kernels/base_gemm/)
set_source_files_properties(${LOWRANK_KERNEL_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(lowrank_emulator STATIC emulator.cpp tensor_map.cpp ${LOWRANK_KERNEL_SOURCES})
target_include_directories(lowrank_emulator BEFORE PRIVATE .)
# The fortified longjmp refuses to change stacks.
target_compile_options(lowrank_emulator PRIVATE -O1 -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-psabi)
target_link_libraries(lowrank_emulator PUBLIC lowrank_host)
