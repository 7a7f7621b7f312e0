# Parsing the libraries' headers is much of the time that a small file takes, so they are parsed once. This is left
# out where it does harm: ccache stores nothing that uses such a header, and clang-tidy cannot read GCC's.
if(CMAKE_CXX_COMPILER_LAUNCHER OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  return()
endif()

# The first of the targets compiles the headers, and the others, which must have its flags, reuse them.
function(gatefuse_precompile headers)
  foreach(target IN LISTS ARGN)
    if(NOT TARGET ${target})
      continue()
    elseif(first)
      target_precompile_headers(${target} REUSE_FROM ${first})
    else()
      set(first ${target})
      target_precompile_headers(${target} PRIVATE ${headers})
    endif()
  endforeach()
endfunction()

set(standard <algorithm> <array> <atomic> <chrono> <cmath> <functional> <map> <memory> <mutex> <optional> <set> <span>
             <string> <variant> <vector>)
# The kernels of other instruction sets have flags that rule it out.
set(parts base ops device reference cpu backends vulkan gguf program weights state blocks models engine capi synthetic
          conformance)
list(TRANSFORM parts PREPEND gatefuse_)
gatefuse_precompile("${standard}" ${parts})
gatefuse_precompile("${standard};<nlohmann/json.hpp>" gatefuse_cli_common)
gatefuse_precompile("${standard};<nlohmann/json.hpp>" gatefuse_cli)
get_property(programs GLOBAL PROPERTY GATEFUSE_TEST_PROGRAMS)
gatefuse_precompile("${standard};<gtest/gtest.h>" ${programs})
