// What crosses between C and C++: errors, pointers, and structs of another release's size.
#pragma once

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "gatefuse/gatefuse.h"

namespace gatefuse::capi {

// Both keep a message for gf_last_error(): the one given, or that of the exception being handled.
gf_status report(gf_status status, const char* message) noexcept;
gf_status report_exception() noexcept;

template <class Body>
gf_status guard(const Body& body) noexcept {
  try {
    body();
    return GF_OK;
  } catch (...) {
    return report_exception();
  }
}

template <class Value>
Value& required(Value* pointer, const char* name) {
  if (pointer == nullptr) fail(Status::invalid_argument, name, ": expected a pointer, got null");
  return *pointer;
}

// How many bytes a caller's struct has. It refuses a size that no release can have had.
size_t checked_size(uint64_t declared, const char* name);
// Whether a struct of `size` bytes has a field that is set beyond its first `known_size`.
bool sets_field_past(const void* given, size_t known_size, size_t size);

// Fields that an older caller does not have are zero, which is their default.
template <class Struct>
Struct read_sized(const void* given, uint64_t declared, const char* name) {
  const size_t size = checked_size(declared, name);
  if (sets_field_past(given, sizeof(Struct), size)) {
    fail(Status::unsupported, name, ": a field is set that gatefuse ", gf_version(), " does not have");
  }
  Struct value{};
  std::memcpy(&value, given, std::min(size, sizeof(Struct)));
  return value;
}

// Null gives the defaults. A struct that was only zeroed has size 0, which stands for its first release's.
template <class Struct>
Struct read_options(const Struct* given, size_t first_size, const char* name) {
  if (given == nullptr) return {};
  return read_sized<Struct>(given, given->size != 0 ? given->size : first_size, name);
}

// Writes as much as the caller's struct has room for. Fields of a later release become zero.
template <class Struct>
void write_sized(Struct* target, const Struct& value, uint64_t declared, const char* name) {
  const size_t size = checked_size(declared, name);
  std::memset(target, 0, size);
  std::memcpy(target, &value, std::min(size, sizeof(Struct)));
}

}  // namespace gatefuse::capi
