# The linker keeps one copy of a weak function for the whole library, so a kernel set that needs newer
# instructions must define none outside its own namespace.
foreach(set avx2 avx_vnni avx512 amx neon)
  if(TARGET gatefuse_cpu_${set} AND CMAKE_NM)
    add_test(NAME kernel_set_symbols.${set}
             COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/kernel_set_symbols.sh ${CMAKE_NM} ${set}
                     $<TARGET_OBJECTS:gatefuse_cpu_${set}> COMMAND_EXPAND_LISTS)
  endif()
endforeach()
