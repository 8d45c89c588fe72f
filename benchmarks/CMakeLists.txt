if(LOWRANK_CUDA)
  add_library(lowrank_floor SHARED floor.cu)
  add_executable(lowrank_tune tune.cpp floor.cu)
  target_link_libraries(lowrank_tune PRIVATE lowrank_kernels)
  set_target_properties(lowrank_floor lowrank_tune PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endif()
