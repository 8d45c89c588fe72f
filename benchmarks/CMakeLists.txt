add_library(lowrank_floor SHARED floor.cu)
add_executable(lowrank_tune floor.cu tune/main.cpp tune/search.cpp tune/stopwatch.cpp)
target_include_directories(lowrank_tune PRIVATE .)
target_link_libraries(lowrank_tune PRIVATE lowrank_host lowrank_device)
set_target_properties(lowrank_floor lowrank_tune PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
add_dependencies(develop lowrank_floor lowrank_tune)
