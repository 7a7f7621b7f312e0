set(generated ${CMAKE_CURRENT_BINARY_DIR}/shaders)
set(index 0)
foreach(format IN LISTS GATEFUSE_FORMATS)
  string(TOLOWER ${format} name)
  string(APPEND format_includes "#include \"formats/${name}.glsl\"\n")
  string(APPEND format_applications "apply(${index}, ${name}) ")
  math(EXPR index "${index} + 1")
endforeach()
configure_file(shaders/format_list.glsl.in ${generated}/format_list.glsl @ONLY)

set(glslc ${GATEFUSE_GLSLC} --target-env=vulkan1.2 -Werror -I${CMAKE_CURRENT_SOURCE_DIR}/shaders -I${generated})

# Adds the shaders of a faster set to the list `shaders`, if the compiler knows the set's extension.
function(gatefuse_shader_set extension)
  file(WRITE ${generated}/probe.comp "#version 450\n#extension ${extension} : require\nvoid main() {}\n")
  execute_process(COMMAND ${glslc} ${generated}/probe.comp -o ${generated}/probe.spv
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    message(STATUS "${GATEFUSE_GLSLC} lacks ${extension}, so the Vulkan back end goes without: ${ARGN}")
  else()
    set(shaders ${shaders} ${ARGN} PARENT_SCOPE)
  endif()
endfunction()

set(shaders accept_drafts attention_float attention_merge block_choice block_scores combine convolution copy decode
            delta delta_step gated hadamard norm normed_residual prepare probe_float probe_memory rope rope_plain route
            sample_finish sample_scan sort sparse_attention sparse_merge stream_norm tile_float token transposed)
# A device that has subgroup arithmetic gets these as NAME_subgroups, compiled with SUBGROUPS defined. No other gets thin.
set(with_subgroups norm normed_residual prepare route stream_norm thin token)
list(TRANSFORM with_subgroups APPEND _subgroups)
list(APPEND shaders ${with_subgroups})
list(TRANSFORM shaders REPLACE ".+" "${generated}/\\0.spv" OUTPUT_VARIABLE baseline)
set_property(GLOBAL PROPERTY GATEFUSE_BASELINE_SHADERS ${baseline})
gatefuse_shader_set(GL_EXT_integer_dot_product probe_dot tile_dot vector_dot)
gatefuse_shader_set(GL_KHR_cooperative_matrix attention_matrix attention_slim delta_norm delta_scan direct_matrix
                    probe_direct_matrix probe_matrix probe_sum_matrix tile_matrix wide_matrix wide_weights)

file(GLOB includes CONFIGURE_DEPENDS shaders/*.glsl shaders/*.h shaders/formats/*.glsl)
foreach(name IN LISTS shaders)
  string(REGEX REPLACE "_subgroups$" "" stem ${name})
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${stem}.comp)
  # Drivers optimize the others as well as glslc does. This one spills its matrices unless they reach NVIDIA's
  # as plain values, and is then four times as slow.
  set(level -O0)
  if(name STREQUAL attention_matrix)
    set(level -O)
  elseif(name IN_LIST with_subgroups)
    list(APPEND level -DSUBGROUPS)
  endif()
  add_custom_command(OUTPUT ${generated}/${name}.inc ${generated}/${name}.spv
                     COMMAND ${glslc} ${level} ${source} -mfmt=c -o ${generated}/${name}.inc
                     COMMAND ${glslc} ${level} ${source} -o ${generated}/${name}.spv
                     DEPENDS ${source} ${includes} ${generated}/format_list.glsl
                     COMMENT "Compiling the shader ${name}" VERBATIM)
  list(APPEND compiled ${generated}/${name}.inc)
  string(APPEND entries "static constexpr uint32_t ${name}[] =\n#include \"${name}.inc\"\n;\n"
                        "if (name == \"${name}\") return ${name};\n")
endforeach()
file(CONFIGURE OUTPUT ${generated}/shader_list.inc CONTENT "${entries}" @ONLY)
add_custom_target(gatefuse_shaders DEPENDS ${compiled})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
gatefuse_part(vulkan ${sources})
add_dependencies(gatefuse_vulkan gatefuse_shaders)
target_include_directories(gatefuse_vulkan PRIVATE ${generated})
target_include_directories(gatefuse_vulkan SYSTEM PUBLIC ${GATEFUSE_VULKAN_HEADERS})
gatefuse_optimize_less(gatefuse_vulkan)
