# Each folder uses only those above it.
gatefuse_folder_part(base)
add_subdirectory(formats)
gatefuse_folder_part(ops)
gatefuse_folder_part(backend)
gatefuse_folder_part(backends/reference)
add_subdirectory(backends/cpu)
gatefuse_folder_part(devices)
if(GATEFUSE_CUDA)
  add_subdirectory(backends/cuda)
  target_compile_definitions(gatefuse_devices PRIVATE GATEFUSE_WITH_CUDA)
endif()
gatefuse_folder_part(gguf)
gatefuse_folder_part(model)
gatefuse_folder_part(capi)
target_compile_definitions(gatefuse_capi PRIVATE GATEFUSE_VERSION="${PROJECT_VERSION}")

# All parts with their C++ interfaces, for the command, the tests and the benchmarks.
get_property(parts GLOBAL PROPERTY GATEFUSE_PARTS)
add_library(gatefuse_internal STATIC)
target_link_libraries(gatefuse_internal PUBLIC ${parts})

add_subdirectory(synthetic)
add_subdirectory(conformance)
