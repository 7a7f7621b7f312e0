# These link only the parts that read and check files, so that no tuned kernel is compiled with instrumentation.
set(parts gatefuse_base gatefuse_ops gatefuse_device gatefuse_reference gatefuse_gguf gatefuse_program
          gatefuse_weights gatefuse_state gatefuse_blocks gatefuse_models)
add_library(gatefuse_fuzzed STATIC ${PROJECT_SOURCE_DIR}/cli/npy.cpp)
target_include_directories(gatefuse_fuzzed PUBLIC ${PROJECT_SOURCE_DIR}/cli ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(gatefuse_fuzzed PUBLIC ${parts})

add_executable(fuzz_seeds seeds.cpp)
target_link_libraries(fuzz_seeds PRIVATE gatefuse_fuzzed)
add_custom_target(fuzzers DEPENDS fuzz_seeds)
foreach(reader gguf npy)
  add_executable(fuzz_${reader} ${reader}.cpp)
  target_link_libraries(fuzz_${reader} PRIVATE gatefuse_fuzzed)
  target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${reader})
endforeach()
