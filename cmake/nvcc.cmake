# Older compilers serialize Hopper's wgmma instructions (ptxas warning C7515), which makes the matmuls and attention
# slow. scripts/configure reads this line too.
set(GATEFUSE_OLDEST_NVCC 12.4)

# What the nvcc that CMake would take prints for a flag. It sets `nvcc` and `text`.
macro(gatefuse_ask_nvcc flag)
  set(candidates ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc)
  list(GET candidates 0 nvcc)
  execute_process(COMMAND ${nvcc} ${flag} OUTPUT_VARIABLE text ERROR_QUIET)
endmacro()

# Sets `obstacle` to why that nvcc is too old, or to nothing.
function(gatefuse_examine_nvcc obstacle)
  gatefuse_ask_nvcc(--version)
  set(${obstacle} "" PARENT_SCOPE)
  if(text MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS GATEFUSE_OLDEST_NVCC)
    set(${obstacle} "${nvcc} is release ${CMAKE_MATCH_1}, and the CUDA back end needs ${GATEFUSE_OLDEST_NVCC} or newer"
        PARENT_SCOPE)
  endif()
endfunction()

# Sets `result` to the architectures of this machine's GPUs. One that nvcc does not know yet gets PTX.
function(gatefuse_present_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE lines ERROR_QUIET)
  string(REPLACE "\n" ";" lines "${lines}")
  list(FILTER lines INCLUDE REGEX "^([89]|[1-9][0-9])\\.[0-9]$")
  string(REPLACE "." "" numbers "${lines}")
  gatefuse_ask_nvcc(--list-gpu-code)
  set(found "")
  foreach(number IN LISTS numbers)
    if(number EQUAL 90)
      list(APPEND found 90a-real)
    elseif(text MATCHES "sm_${number}\n")
      list(APPEND found ${number}-real)
    else()
      list(APPEND found 90-virtual)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES found)
  set(${result} ${found} PARENT_SCOPE)
endfunction()
