# The tests in python/ find these beside the command.
foreach(example diffusion_block generate vit_block)
  add_executable(${example} ${PROJECT_SOURCE_DIR}/examples/${example}.c)
  target_link_libraries(${example} PRIVATE gatefuse::static)
  set_target_properties(${example} PROPERTIES LINKER_LANGUAGE CXX)  # which brings a sanitizer's runtime
  add_dependencies(tests ${example})
endforeach()
