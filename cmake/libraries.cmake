# The public libraries, gatefuse::gatefuse (shared) and gatefuse::static, from the same objects.
include(GNUInstallDirs)
get_property(parts GLOBAL PROPERTY GATEFUSE_PARTS)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)

add_library(gatefuse_shared SHARED ${objects})
add_library(gatefuse_static STATIC ${objects})
add_library(gatefuse::gatefuse ALIAS gatefuse_shared)
add_library(gatefuse::static ALIAS gatefuse_static)
set_target_properties(gatefuse_shared PROPERTIES EXPORT_NAME gatefuse)
if(NOT SKBUILD)  # a wheel holds no links, and each name would be a copy
  set_target_properties(gatefuse_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
if(GATEFUSE_CORE)
  target_link_options(gatefuse_shared PRIVATE LINKER:--no-undefined)
  # By its file, so that the CMake package does not name it.
  target_link_libraries(gatefuse_shared PRIVATE $<BUILD_INTERFACE:$<TARGET_FILE:gatefuse_internal>>)
  add_dependencies(gatefuse_shared gatefuse_internal)
endif()
set_target_properties(gatefuse_static PROPERTIES EXPORT_NAME static)

foreach(library gatefuse_shared gatefuse_static)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME gatefuse LINKER_LANGUAGE CXX
                                              LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
                                              ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  if(GATEFUSE_CUDA)
    target_link_libraries(${library} PRIVATE CUDA::cudart_static)
  endif()
endforeach()

# A C program's linker does not add the C++ runtime by itself.
set(GATEFUSE_CXX_RUNTIME ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(REMOVE_ITEM GATEFUSE_CXX_RUNTIME ${CMAKE_C_IMPLICIT_LINK_LIBRARIES} "")
foreach(library IN LISTS GATEFUSE_CXX_RUNTIME)
  target_link_libraries(gatefuse_static INTERFACE $<$<NOT:$<LINK_LANGUAGE:CXX>>:${library}>)
endforeach()

# Hidden visibility alone would still export the standard library's templates and the CUDA runtime.
if(APPLE)
  target_link_options(gatefuse_shared PRIVATE LINKER:-exported_symbols_list,${CMAKE_CURRENT_LIST_DIR}/exports-macos.txt)
else()
  target_link_options(gatefuse_shared PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
  set_property(TARGET gatefuse_shared APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
endif()
