# Parsing the standard headers is much of the time that a small file takes, so they are parsed once. This is left
# out where it does harm: ccache stores nothing that uses such a header, and clang-tidy cannot read GCC's.
if(CMAKE_CXX_COMPILER_LAUNCHER OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  return()
endif()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/precompiled.cpp CONTENT "")
add_library(gatefuse_precompiled OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/precompiled.cpp)
target_link_libraries(gatefuse_precompiled PRIVATE gatefuse_settings)
target_precompile_headers(gatefuse_precompiled PRIVATE <algorithm> <array> <atomic> <chrono> <cmath> <functional>
                          <map> <memory> <mutex> <optional> <set> <span> <string> <variant> <vector>)

# The kernels of other instruction sets have flags that rule it out.
foreach(name base ops device reference cpu backends vulkan gguf program weights state blocks models engine capi
             synthetic conformance)
  if(TARGET gatefuse_${name})
    target_precompile_headers(gatefuse_${name} REUSE_FROM gatefuse_precompiled)
  endif()
endforeach()
