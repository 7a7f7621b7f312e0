if(NOT TARGET gatefuse_cli_common)
  message(FATAL_ERROR "GATEFUSE_BENCH needs GATEFUSE_CLI=ON")
endif()
# Give the prefix that ggml or llama.cpp was installed to in CMAKE_PREFIX_PATH.
find_package(ggml REQUIRED)
find_package(llama QUIET)

function(gatefuse_comparison peer)
  add_executable(gatefuse_versus_${peer} versus_${peer}.cpp ggml_model.cpp ${ARGN})
  target_link_libraries(gatefuse_versus_${peer} PRIVATE gatefuse_cli_common ggml::ggml)
  target_compile_options(gatefuse_versus_${peer} PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O1>)
  set_target_properties(gatefuse_versus_${peer} PROPERTIES OUTPUT_NAME gatefuse-versus-${peer})
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # libggml has no search path of its own, so the program loads its back ends; and a RUNPATH, unlike an
    # RPATH, lets LD_LIBRARY_PATH choose another build of ggml.
    target_link_options(gatefuse_versus_${peer} PRIVATE LINKER:--no-as-needed LINKER:--enable-new-dtags)
  endif()
endfunction()

gatefuse_comparison(ggml ggml_run.cpp)
if(llama_FOUND)
  gatefuse_comparison(llama llama_engine.cpp)
  target_link_libraries(gatefuse_versus_llama PRIVATE llama)
endif()
