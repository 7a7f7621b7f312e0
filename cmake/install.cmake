# Installs the libraries with a CMake package and pkg-config files. The result can be moved.
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/gatefuse)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/gatefuse TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
set(kinds shared)
if(NOT SKBUILD)
  list(APPEND kinds static)
endif()
foreach(kind IN LISTS kinds)
  install(TARGETS gatefuse_${kind} EXPORT gatefuse-${kind})
  install(EXPORT gatefuse-${kind} NAMESPACE gatefuse:: DESTINATION ${package_folder})
endforeach()

set(static_libraries ${CMAKE_DL_LIBS} ${GATEFUSE_CXX_RUNTIME})
set(static_flags -pthread)
if(GATEFUSE_CUDA AND static IN_LIST kinds)
  get_filename_component(cuda_root ${CUDAToolkit_BIN_DIR} DIRECTORY)
  get_target_property(cuda_runtime CUDA::cudart_static IMPORTED_LOCATION)
  get_filename_component(cuda_libraries ${cuda_runtime} DIRECTORY)
  list(PREPEND static_libraries cudart_static rt)
  list(APPEND static_flags -L${cuda_libraries})
endif()

configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/gatefuse-config.cmake.in gatefuse-config.cmake
                              INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(gatefuse-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/gatefuse-config.cmake ${PROJECT_BINARY_DIR}/gatefuse-config-version.cmake
        DESTINATION ${package_folder})

list(TRANSFORM static_libraries PREPEND -l REGEX "^[^-/]")
string(JOIN " " static_flags ${static_flags} ${static_libraries})
file(RELATIVE_PATH libraries_to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

function(gatefuse_pkg_config name libraries private_libraries)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/gatefuse.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
gatefuse_pkg_config(gatefuse "-L\${libdir} -lgatefuse" "${static_flags}")
# With both libraries in one folder, -lgatefuse takes the shared one even after `pkg-config --static`.
if(static IN_LIST kinds)
  gatefuse_pkg_config(gatefuse-static "\${libdir}/libgatefuse.a ${static_flags}" "")
endif()
