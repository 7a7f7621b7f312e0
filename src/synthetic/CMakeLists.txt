# Seeded test data for the command, the tests and the benchmarks. Not part of the installed library.
add_library(gatefuse_synthetic STATIC EXCLUDE_FROM_ALL host_tensor.cpp random.cpp weights.cpp)
target_link_libraries(gatefuse_synthetic PUBLIC gatefuse_internal)
