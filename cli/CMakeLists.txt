add_library(gatefuse_npy STATIC npy.cpp)
target_include_directories(gatefuse_npy PUBLIC .)
target_link_libraries(gatefuse_npy PUBLIC gatefuse_internal)
