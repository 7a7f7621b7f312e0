if(GATEFUSE_INSTALL)
  add_test(NAME installed_library
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed_library.sh ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR})
  set_tests_properties(installed_library PROPERTIES ENVIRONMENT
                       "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};CMAKE_GENERATOR=${CMAKE_GENERATOR}")
endif()
