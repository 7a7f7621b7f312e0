if(NOT GATEFUSE_CUDA)
  return()
endif()

# The linker sends these calls of the CUDA runtime to the test, which so needs no GPU. CUDA 12 adds _v2 to one name.
set(mocked cudaDeviceGetAttribute cudaDriverGetVersion cudaFuncGetAttributes cudaGetDevice cudaGetDeviceCount
           cudaGetDeviceProperties cudaGetDeviceProperties_v2 cudaMemGetInfo)
list(TRANSFORM mocked PREPEND LINKER:--wrap=)
add_executable(cuda_runtime_test ${CMAKE_CURRENT_LIST_DIR}/backends/cuda/runtime_test.cpp)
target_link_libraries(cuda_runtime_test PRIVATE gatefuse_internal CUDA::cudart_static GTest::gtest_main)
target_link_options(cuda_runtime_test PRIVATE ${mocked})
gtest_discover_tests(cuda_runtime_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
add_dependencies(tests cuda_runtime_test)

add_executable(cuda_layers_test ${CMAKE_CURRENT_LIST_DIR}/backends/cuda/layers_test.cpp)
target_link_libraries(cuda_layers_test PRIVATE gatefuse_conformance CUDA::cudart_static GTest::gtest_main)
gtest_discover_tests(cuda_layers_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
add_dependencies(tests cuda_layers_test)
