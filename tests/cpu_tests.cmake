# The linker keeps one copy of a weak function for the whole library, so a kernel set that needs newer
# instructions must define none outside its own namespace.
if(TARGET gatefuse_cpu_avx2 AND CMAKE_NM)
  add_test(NAME kernel_set_symbols COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/kernel_set_symbols.sh ${CMAKE_NM} avx2
                                           $<TARGET_OBJECTS:gatefuse_cpu_avx2> COMMAND_EXPAND_LISTS)
endif()
