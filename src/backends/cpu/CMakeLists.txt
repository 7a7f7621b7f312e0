gatefuse_folder_part(backends/cpu)

# Compiles SOURCES, from kernels/, over simd/HEADER.h and into the namespace gatefuse::cpu::NAME.
function(gatefuse_kernels name header)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "" "SOURCES;OPTIONS")
  gatefuse_part(cpu_${name} ${given_SOURCES})
  target_compile_definitions(gatefuse_cpu_${name} PRIVATE GATEFUSE_SET=${name}
                             GATEFUSE_SET_HEADER="backends/cpu/simd/${header}.h")
  # Left to itself, the compiler could fuse a token's arithmetic differently in tiles of different sizes.
  target_compile_options(gatefuse_cpu_${name} PRIVATE -ffp-contract=off ${given_OPTIONS})
  string(TOUPPER ${name} upper)
  target_compile_definitions(gatefuse_cpu PRIVATE GATEFUSE_WITH_${upper})
endfunction()

set(whole_set kernels/set.cpp kernels/formats.cpp kernels/rows.cpp kernels/heads.cpp kernels/attention.cpp
              kernels/sample.cpp kernels/hadamard.cpp kernels/transposed.cpp)
gatefuse_kernels(portable portable SOURCES ${whole_set} kernels/dot_products.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(short_sums kernels/short_sums/unit.cpp)
  gatefuse_per_format(short_sums kernels/short_sums/format.cpp.in)
  list(FILTER short_sums EXCLUDE REGEX "/(f32|f16|bf16|f8|nvfp4|iq[1-3])_[^/]*$")
  gatefuse_kernels(avx2 avx2 SOURCES ${whole_set} ${short_sums} OPTIONS ${avx2})
  if(GATEFUSE_NEWER_X86)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
    gatefuse_kernels(avx_vnni avx_vnni SOURCES kernels/dot_products.cpp OPTIONS ${avx2} -mavxvnni)
    gatefuse_kernels(avx512 avx512 SOURCES ${whole_set} kernels/dot_products.cpp kernels/along_rows/products.cpp
                     OPTIONS ${avx512})
    gatefuse_kernels(amx amx SOURCES kernels/tile_products.cpp OPTIONS ${avx512})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  # The oldest Apple silicon, for which its compilers build, has more than this.
  gatefuse_kernels(neon neon SOURCES ${whole_set} kernels/dot_products.cpp
                   OPTIONS $<$<NOT:$<PLATFORM_ID:Darwin>>:-march=armv8.2-a+dotprod>)
endif()
