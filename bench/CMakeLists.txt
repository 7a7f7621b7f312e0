if(NOT TARGET gatefuse_cli_common)
  message(FATAL_ERROR "GATEFUSE_BENCH needs GATEFUSE_CLI=ON")
endif()
add_executable(gatefuse_expert_policy expert_policy.cpp)
target_link_libraries(gatefuse_expert_policy PRIVATE gatefuse_cli_common gatefuse_npy)
set_target_properties(gatefuse_expert_policy PROPERTIES OUTPUT_NAME gatefuse-expert-policy)

# Give the prefix that ggml or llama.cpp was installed to in CMAKE_PREFIX_PATH.
find_package(ggml REQUIRED)
find_package(llama QUIET)
set(GATEFUSE_IK_PREFIX "" CACHE PATH "Where ik_llama.cpp was installed, to compare with it too")

function(gatefuse_comparison peer library)
  add_executable(gatefuse_versus_${peer} ${ARGN})
  target_link_libraries(gatefuse_versus_${peer} PRIVATE gatefuse_cli_common ${library})
  gatefuse_optimize_less(gatefuse_versus_${peer})
  set_target_properties(gatefuse_versus_${peer} PROPERTIES OUTPUT_NAME gatefuse-versus-${peer})
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # libggml has no search path of its own, so the program loads its back ends; and a RUNPATH, unlike an
    # RPATH, lets LD_LIBRARY_PATH choose another build of ggml.
    target_link_options(gatefuse_versus_${peer} PRIVATE LINKER:--no-as-needed LINKER:--enable-new-dtags)
  endif()
endfunction()

gatefuse_comparison(ggml ggml::ggml versus_ggml.cpp ggml_model.cpp ggml_peer.cpp)
if(llama_FOUND)
  gatefuse_comparison(llama "ggml::ggml;llama" versus_llama.cpp ggml_model.cpp llama_engine.cpp)
  # Only newer releases run MTP heads.
  get_target_property(llama_folders llama INTERFACE_INCLUDE_DIRECTORIES)
  find_file(GATEFUSE_LLAMA_HEADER llama.h HINTS ${llama_folders} REQUIRED)
  file(STRINGS ${GATEFUSE_LLAMA_HEADER} has_heads REGEX llama_set_ctx_state_src)
  if(has_heads)
    gatefuse_comparison(llama-drafts "ggml::ggml;llama" versus_llama_drafts.cpp ggml_model.cpp llama_engine.cpp
                        llama_rounds.cpp)
  endif()
endif()
if(GATEFUSE_IK_PREFIX)
  # Its library has ggml's name, so it is looked for nowhere else.
  find_library(GATEFUSE_IK_LIBRARY ggml PATHS ${GATEFUSE_IK_PREFIX} PATH_SUFFIXES lib lib64 NO_DEFAULT_PATH REQUIRED)
  gatefuse_comparison(ik ${GATEFUSE_IK_LIBRARY} versus_ggml.cpp ik_peer.cpp)
  target_include_directories(gatefuse_versus_ik SYSTEM PRIVATE ${GATEFUSE_IK_PREFIX}/include)
endif()
