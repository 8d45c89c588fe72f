find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git
    GIT_TAG v1.15.2 GIT_SHALLOW ON SYSTEM)
  set(BUILD_GMOCK OFF)
  FetchContent_MakeAvailable(googletest)
endif()

include(GoogleTest)

function(lowrank_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  add_dependencies(develop ${name})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  # Each case is a test of its own, so that one that is skipped hides no other's failure.
  gtest_discover_tests(${name} TEST_PREFIX ${name}. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 900)
endfunction()

add_library(lowrank_kernel_cases OBJECT 
  around_cublas_test.cpp backward_test.cpp base_gemm_test.cpp case.cpp fp16_fixup_test.cpp
  kernel_test.cpp row_norms_test.cpp)
target_link_libraries(lowrank_kernel_cases PUBLIC lowrank_host GTest::gtest)
add_subdirectory(emulator)

set(common lowrank_kernel_cases lowrank_host)
lowrank_test(lowrank_kernel_test SOURCES stale_memory.cu LIBRARIES ${common} lowrank_device)
lowrank_test(lowrank_emulated_test LIBRARIES ${common} lowrank_emulator)
# The planners are compiled again, so that any overflow in them stops the test.
lowrank_test(lowrank_plan_test SOURCES plan_test.cpp route_test.cpp ${LOWRANK_HOST_SOURCES} LIBRARIES lowrank_device)
set(overflow -fsanitize=signed-integer-overflow,shift,integer-divide-by-zero -fno-sanitize-recover=all)
target_compile_options(lowrank_plan_test PRIVATE -O1 ${overflow})
target_link_options(lowrank_plan_test PRIVATE ${overflow})

if(TARGET lowrank_ops)
  lowrank_test(lowrank_without_python_test SOURCES without_python_test.cpp
    LIBRARIES lowrank_torch ${CMAKE_DL_LIBS})
  add_dependencies(lowrank_without_python_test lowrank_ops)
  target_compile_options(lowrank_without_python_test PRIVATE -O0)
  target_compile_definitions(lowrank_without_python_test PRIVATE
    LOWRANK_OPS_LIBRARY="$<TARGET_FILE:lowrank_ops>")
  # As a program that uses a CUDA build of torch is linked.
  link_torch(lowrank_without_python_test PRIVATE c10_cuda torch_cuda)
  target_link_options(lowrank_without_python_test PRIVATE LINKER:--no-as-needed)
endif()
