find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(gatefuse_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(gatefuse_python PRIVATE gatefuse_internal)
target_compile_definitions(gatefuse_python PRIVATE GATEFUSE_VERSION="${PROJECT_VERSION}"
                           GATEFUSE_HAS_CUDA=$<BOOL:${GATEFUSE_CUDA}> GATEFUSE_HAS_VULKAN=$<BOOL:${GATEFUSE_WITH_VULKAN}>)
set_target_properties(gatefuse_python PROPERTIES OUTPUT_NAME _native
                                                 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/gatefuse)
# Our copy of the CUDA runtime and PyTorch's must not see each other's symbols.
if(NOT APPLE)
  target_link_options(gatefuse_python PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS gatefuse_python DESTINATION .)
else()
  # With these links, the build folder serves as PYTHONPATH.
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} gatefuse/*)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/gatefuse)
  list(FILTER entries EXCLUDE REGEX __pycache__)
  foreach(entry IN LISTS entries)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${entry} ${CMAKE_CURRENT_BINARY_DIR}/${entry} SYMBOLIC)
  endforeach()
endif()
