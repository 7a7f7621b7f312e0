# The wheel's libgatefuse-core, which holds all `parts` but the C API. libgatefuse, the command and the Python
# extension are thin, and call its C++ interfaces. Those are no promise to anyone else.
list(REMOVE_ITEM parts gatefuse_capi)
set_property(GLOBAL PROPERTY GATEFUSE_PARTS gatefuse_capi)
foreach(part IN LISTS parts)
  target_compile_options(${part} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
endforeach()

add_library(gatefuse_internal SHARED)
target_link_libraries(gatefuse_internal PUBLIC gatefuse_settings PRIVATE ${parts})
target_link_options(gatefuse_internal PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/core.map
                    LINKER:-Bsymbolic-functions LINKER:--no-undefined)
set_target_properties(gatefuse_internal PROPERTIES OUTPUT_NAME gatefuse-core
                                                   LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
install(TARGETS gatefuse_internal)
