# Older compilers serialize Hopper's wgmma instructions (ptxas warning C7515), which makes the matmuls and attention
# slow. scripts/configure reads this line too.
set(GATEFUSE_OLDEST_NVCC 12.4)

# Sets `obstacle` to why the nvcc that CMake would take is too old, or to nothing.
function(gatefuse_examine_nvcc obstacle)
  set(candidates ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc)
  list(GET candidates 0 nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE text ERROR_QUIET)
  set(${obstacle} "" PARENT_SCOPE)
  if(text MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS GATEFUSE_OLDEST_NVCC)
    set(${obstacle} "${nvcc} is release ${CMAKE_MATCH_1}, and the CUDA back end needs ${GATEFUSE_OLDEST_NVCC} or newer"
        PARENT_SCOPE)
  endif()
endfunction()
