# The library is compiled once, as object libraries called parts, one for each folder of src/.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT GATEFUSE_CORE)
  set(CMAKE_CXX_VISIBILITY_PRESET hidden)
endif()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
find_package(Threads REQUIRED)

# What all of the project's own code is compiled with.
add_library(gatefuse_settings INTERFACE)
target_include_directories(gatefuse_settings INTERFACE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include
                                                       ${PROJECT_BINARY_DIR}/generated)
target_compile_options(gatefuse_settings INTERFACE
                       $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow -Wno-missing-field-initializers>)
target_link_libraries(gatefuse_settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
if(MINGW)
  # GCC spills vectors as if the stack were aligned for them, and on Windows it is not.
  target_compile_options(gatefuse_settings INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
  target_compile_definitions(gatefuse_settings INTERFACE _WIN32_WINNT=0x0A00)
  add_link_options(-static)  # so that no library of the compiler has to go with them
endif()

# gatefuse_part(NAME SOURCES...) makes the target gatefuse_NAME, whose objects go into the library.
function(gatefuse_part name)
  add_library(gatefuse_${name} OBJECT ${ARGN})
  target_link_libraries(gatefuse_${name} PUBLIC gatefuse_settings)
  set_property(GLOBAL APPEND PROPERTY GATEFUSE_PARTS gatefuse_${name})
endfunction()

# For targets that have no hot code, and would take far longer to compile at a higher level.
function(gatefuse_optimize_less)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O1>)
  endforeach()
endfunction()

# Makes a part of all .cpp files in a folder of src/.
function(gatefuse_folder_part folder)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp)
  get_filename_component(name ${folder} NAME)
  gatefuse_part(${name} ${sources})
endfunction()
