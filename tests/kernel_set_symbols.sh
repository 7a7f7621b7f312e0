#!/bin/sh
# Usage: kernel_set_symbols.sh NM SET OBJECT...
# Fails if the objects export a function whose mangled name does not mention the set's namespace.
set -eu
nm=$1
name=$2
shift 2
# The set's table counts too, since some sets export nothing else.
functions=$("$nm" --defined-only "$@" | awk '$2 ~ /^[TWD]$/ { print $3 }')
test -n "$functions"
# Clang's helper for noexcept only calls std::terminate.
! echo "$functions" | grep -v -e "8gatefuse3cpu${#name}$name" -e __clang_call_terminate
