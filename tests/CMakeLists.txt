find_package(GTest REQUIRED)
include(GoogleTest)

include_directories(.)
# The library does the work, and optimizing the tests takes longer than running them.
add_compile_options(-O0)

# Each FOLDER/NAME_test.cpp is a program of its own, the target NAME_test. The target `tests` builds them all.
add_custom_target(tests)
file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE gatefuse_conformance GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  add_dependencies(tests ${name})
  set_property(GLOBAL APPEND PROPERTY GATEFUSE_TEST_PROGRAMS ${name})
endforeach()

# Tests of other kinds register themselves in a NAME_tests.cmake beside this file.
file(GLOB registrations CONFIGURE_DEPENDS *_tests.cmake)
foreach(registration IN LISTS registrations)
  include(${registration})
endforeach()
