# The cases that every back end must pass, and their judge. Not part of the installed library.
file(GLOB sources CONFIGURE_DEPENDS *.cpp cases/*.cpp)
add_library(gatefuse_conformance STATIC EXCLUDE_FROM_ALL ${sources})
target_link_libraries(gatefuse_conformance PUBLIC gatefuse_synthetic)
