if(NOT GATEFUSE_WITH_VULKAN)
  return()
endif()
get_property(baseline GLOBAL PROPERTY GATEFUSE_BASELINE_SHADERS)
list(TRANSFORM baseline REPLACE ".*/(.*)\\.spv" "\"\\1\"" OUTPUT_VARIABLE names)
list(JOIN names "," names)

file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/vulkan/*.cpp)
add_executable(vulkan_test ${sources})
target_link_libraries(vulkan_test PRIVATE gatefuse_conformance GTest::gtest_main)
target_compile_definitions(vulkan_test PRIVATE GATEFUSE_BASELINE_SHADERS=${names})
target_compile_options(vulkan_test PRIVATE -O0)
gtest_discover_tests(vulkan_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES COST 100)
add_dependencies(tests vulkan_test)

# MoltenVK translates shaders in the same way. Metal 3 is the first with buffer addresses.
find_program(GATEFUSE_SPIRV_CROSS spirv-cross)
foreach(shader IN LISTS baseline)
  get_filename_component(name ${shader} NAME_WE)
  add_test(NAME VulkanMetal.${name} COMMAND ${GATEFUSE_SPIRV_CROSS} --msl --msl-version 30000 ${shader})
  set_tests_properties(VulkanMetal.${name} PROPERTIES PASS_REGULAR_EXPRESSION "kernel void main0"
                                                      DISABLED $<NOT:$<BOOL:${GATEFUSE_SPIRV_CROSS}>>)
endforeach()
