#!/usr/bin/env bash
# Usage: tests/installed_library.sh BUILD LIBDIR
# Installs a build, moves it, and uses it from C in every supported way.
set -euo pipefail
examples=$(cd "$(dirname "$0")/../examples" && pwd)
build=$(cd "$1" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "failed at line $LINENO: $BASH_COMMAND" >&2' ERR
set -E
cd "$scratch"

cmake --install "$build" --prefix "$scratch/first" >/dev/null
mv first moved
libraries=$scratch/moved/$2

# The shared library exports the header's functions and nothing else.
diff <(grep -ohP '^GF_API [^(]*?\Kgf_\w+(?=\()' moved/include/gatefuse/*.h | sort) \
  <(nm -D --defined-only "$libraries/libgatefuse.so" | awk '{print $3}' | sort)
needed() { readelf -d "$1" | sed -n 's/.*NEEDED.*\[\(.*\)\]/\1/p'; }
[[ $(needed "$libraries/libgatefuse.so") != *libcuda* ]]

# A struct with padding could not grow: an old caller's garbage would lie where a new field does.
strict=(-Wall -Wextra -Wpedantic -Werror -Imoved/include -fsyntax-only)
"${CC:-cc}" -std=c99 "${strict[@]}" -Wpadded "$examples"/*.c
"${CXX:-c++}" -std=c++17 "${strict[@]}" -x c++ - <<<'#include <gatefuse/gatefuse.hpp>'

check() { # PROGRAM shared|static
  local output linked=static
  output=$(LD_LIBRARY_PATH=$libraries "$1")
  echo "$1: $output"
  [[ $output == *"3 of 3 tokens are right" ]]
  if [[ $(needed "$1") == *libgatefuse.so.[0-9]* ]]; then linked=shared; fi
  [[ $linked == "$2" ]]
}

cmake -S "$examples" -B package -DCMAKE_PREFIX_PATH="$scratch/moved" >/dev/null
cmake --build package
check package/own_buffers shared
check package/own_buffers_static static

with_pkg_config() { # PACKAGE
  local flags
  read -ra flags < <(PKG_CONFIG_PATH=$libraries/pkgconfig pkg-config --cflags --libs "$1")
  "${CC:-cc}" "$examples/own_buffers.c" "${flags[@]}" -lm -o "$1"
}
with_pkg_config gatefuse
check ./gatefuse shared
with_pkg_config gatefuse-static
check ./gatefuse-static static
