# For Apple silicon and macOS 13, with the `zig` on PATH, which brings the system's headers.
# CMAKE_PREFIX_PATH names a folder with the libraries of headers, and without Linux's own.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
find_program(GATEFUSE_ZIG zig REQUIRED)
set(CMAKE_C_COMPILER ${GATEFUSE_ZIG} cc -target aarch64-macos.13.0)
set(CMAKE_CXX_COMPILER ${GATEFUSE_ZIG} c++ -target aarch64-macos.13.0)
set(CMAKE_AR ${GATEFUSE_ZIG} CACHE FILEPATH "")
set(CMAKE_CXX_ARCHIVE_CREATE "<CMAKE_AR> ar --format=darwin qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_APPEND "<CMAKE_AR> ar --format=darwin qs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
# Zig has no install_name_tool, so what is built has its final names at once.
set(CMAKE_INSTALL_NAME_TOOL false CACHE FILEPATH "")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
# With modules, the system's math.h asks for a part of float.h, and Zig's libc++ then takes all of it for included.
set(CMAKE_CXX_FLAGS_INIT "-Xclang -fno-cxx-modules")
