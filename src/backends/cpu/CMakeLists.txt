gatefuse_folder_part(backends/cpu)

# A kernel set is the code in kernels/, compiled over simd/NAME.h into the namespace gatefuse::cpu::NAME.
set(kernel_sources kernels/set.cpp kernels/rows.cpp kernels/heads.cpp kernels/attention.cpp)
gatefuse_per_format(kernel_sources kernels/format.cpp.in)

function(gatefuse_kernel_set name)
  gatefuse_part(cpu_${name} ${kernel_sources})
  target_compile_definitions(gatefuse_cpu_${name} PRIVATE GATEFUSE_SET=${name}
                             GATEFUSE_SET_HEADER="backends/cpu/simd/${name}.h")
  # Left to itself, the compiler could fuse a token's arithmetic differently in tiles of different sizes.
  target_compile_options(gatefuse_cpu_${name} PRIVATE -ffp-contract=off ${ARGN})
  string(TOUPPER ${name} upper)
  target_compile_definitions(gatefuse_cpu PRIVATE GATEFUSE_WITH_${upper})
endfunction()

gatefuse_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  gatefuse_kernel_set(avx2 -mavx2 -mfma -mf16c)
endif()
