# Stands in for tests that this build lacks. It is skipped, unless GATEFUSE_TEST_VULKAN demands them.
function(gatefuse_missing_vulkan_test name reason)
  add_test(NAME ${name} COMMAND sh -c "echo '${reason}'; test -n \"\${GATEFUSE_TEST_VULKAN+set}\" || exit 77; exit 1")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

if(NOT GATEFUSE_WITH_VULKAN)
  gatefuse_missing_vulkan_test(VulkanBackEnd "this build has no Vulkan back end")
  return()
endif()
get_property(baseline GLOBAL PROPERTY GATEFUSE_BASELINE_SHADERS)
list(TRANSFORM baseline REPLACE ".*/(.*)\\.spv" "\"\\1\"" OUTPUT_VARIABLE names)
list(JOIN names "," names)

file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/backends/vulkan/*.cpp)
add_executable(vulkan_test ${sources})
target_link_libraries(vulkan_test PRIVATE gatefuse_conformance GTest::gtest_main)
target_compile_definitions(vulkan_test PRIVATE GATEFUSE_BASELINE_SHADERS=${names})
target_compile_options(vulkan_test PRIVATE -O0)
gtest_discover_tests(vulkan_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES COST 100)
add_dependencies(tests vulkan_test)

# MoltenVK translates shaders in the same way. Metal 3 is the first with buffer addresses.
find_program(GATEFUSE_SPIRV_CROSS spirv-cross)
if(NOT GATEFUSE_SPIRV_CROSS)
  gatefuse_missing_vulkan_test(VulkanMetal "spirv-cross is not installed")
  return()
endif()
foreach(shader IN LISTS baseline)
  get_filename_component(name ${shader} NAME_WE)
  add_test(NAME VulkanMetal.${name} COMMAND ${GATEFUSE_SPIRV_CROSS} --msl --msl-version 30000 ${shader})
  set_tests_properties(VulkanMetal.${name} PROPERTIES PASS_REGULAR_EXPRESSION "kernel void main0"
                                                      FAIL_REGULAR_EXPRESSION "unimplemented op")
endforeach()
