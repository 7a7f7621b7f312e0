# A wheel's build has found or fetched them already.
if(NOT SKBUILD)
  find_package(CLI11 2.1 REQUIRED)
  find_package(fmt 8 REQUIRED)
  find_package(nlohmann_json 3.10 REQUIRED)
endif()

# None of this code is hot, and the libraries' templates take far longer to compile at a higher level.
add_compile_options($<$<CONFIG:Release,RelWithDebInfo>:-O1>)

add_library(gatefuse_npy STATIC npy.cpp)
target_include_directories(gatefuse_npy PUBLIC .)
target_link_libraries(gatefuse_npy PUBLIC gatefuse_internal)

file(GLOB model_shapes CONFIGURE_DEPENDS whole_model/shapes/*.cpp)

# What the subcommands share with each other and with bench/.
add_library(gatefuse_cli_common STATIC
            command.cpp device_choice.cpp layer_text.cpp progress.cpp text.cpp timing.cpp
            chain/audit.cpp chain/chain.cpp chain/chain_choice.cpp chain/chain_run.cpp chain/shapes.cpp
            chain/time_limit.cpp whole_model/engine.cpp whole_model/generated.cpp whole_model/model_choice.cpp
            whole_model/model_shapes.cpp whole_model/model_writer.cpp whole_model/walk.cpp whole_model/workload.cpp
            whole_model/rounds.cpp whole_model/round_costs.cpp whole_model/workload_limit.cpp ${model_shapes})
target_include_directories(gatefuse_cli_common PUBLIC .)
target_link_libraries(gatefuse_cli_common PUBLIC gatefuse_conformance nlohmann_json::nlohmann_json
                                          PRIVATE CLI11::CLI11 fmt::fmt-header-only)
set_source_files_properties(command.cpp PROPERTIES COMPILE_OPTIONS -O0
                            COMPILE_DEFINITIONS GATEFUSE_VERSION_TEXT="${PROJECT_VERSION}")

add_executable(gatefuse_cli main.cpp bench_moe.cpp check.cpp devices.cpp formats.cpp inspect.cpp moe.cpp)
target_sources(gatefuse_cli PRIVATE bench_rows.cpp bench_sample.cpp rows/row_run.cpp rows/workloads.cpp)
target_sources(gatefuse_cli PRIVATE attention/bench.cpp attention/workload.cpp whole_model/bench.cpp
               whole_model/prospects.cpp)
target_sources(gatefuse_cli PRIVATE whole_model/bench_engine.cpp whole_model/named_sampling.cpp
               whole_model/bench_drafts.cpp whole_model/scheduled_runs.cpp)
target_link_libraries(gatefuse_cli PRIVATE gatefuse_cli_common gatefuse_npy)
target_compile_options(gatefuse_cli PRIVATE $<$<CONFIG:Sanitize>:-O0>)
set_target_properties(gatefuse_cli PROPERTIES OUTPUT_NAME gatefuse)

if(GATEFUSE_INSTALL)
  install(TARGETS gatefuse_cli)
endif()
