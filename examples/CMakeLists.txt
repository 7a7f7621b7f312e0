# A project of its own. It uses an installed gatefuse, or with -DGATEFUSE_SOURCE=FOLDER builds one inside it.
cmake_minimum_required(VERSION 3.22)
project(gatefuse_examples LANGUAGES C)
set(CMAKE_C_STANDARD 99)

if(GATEFUSE_SOURCE)
  add_subdirectory(${GATEFUSE_SOURCE} gatefuse EXCLUDE_FROM_ALL)
else()
  find_package(gatefuse 0.1 REQUIRED)
endif()

foreach(example own_buffers gguf_layer generate diffusion_block vit_block)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE gatefuse::gatefuse m)
endforeach()

if(TARGET gatefuse::static)
  add_executable(own_buffers_static own_buffers.c)
  target_link_libraries(own_buffers_static PRIVATE gatefuse::static m)
endif()
