if(NOT TARGET gatefuse_cli_common)
  message(FATAL_ERROR "GATEFUSE_BENCH needs GATEFUSE_CLI=ON")
endif()
# Give the prefix that ggml was installed to in CMAKE_PREFIX_PATH.
find_package(ggml REQUIRED)

add_executable(gatefuse_versus_ggml ggml_model.cpp ggml_run.cpp versus_ggml.cpp)
target_link_libraries(gatefuse_versus_ggml PRIVATE gatefuse_cli_common ggml::ggml)
target_compile_options(gatefuse_versus_ggml PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O1>)
set_target_properties(gatefuse_versus_ggml PROPERTIES OUTPUT_NAME gatefuse-versus-ggml)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # libggml has no search path of its own, so the program loads its back ends; and a RUNPATH, unlike an RPATH,
  # lets LD_LIBRARY_PATH choose another build of ggml.
  target_link_options(gatefuse_versus_ggml PRIVATE LINKER:--no-as-needed LINKER:--enable-new-dtags)
endif()
