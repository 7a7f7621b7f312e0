#include "capi/boundary.h"

#include <array>
#include <cstdio>
#include <new>

#include "base/type.h"

namespace gatefuse::capi {
namespace {

// No string: reporting must not allocate, and a destructor would keep the library from being unloaded.
thread_local std::array<char, 2048> last_error{};

}  // namespace

gf_status report(gf_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

gf_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(static_cast<gf_status>(error.status()), error.what());
  } catch (const std::bad_alloc&) {
    return report(GF_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(GF_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(GF_INTERNAL_ERROR, "an unknown exception");
  }
}

size_t checked_size(uint64_t declared, const char* name) {
  constexpr uint64_t largest = 1 << 14;
  if (declared == 0 || declared % 8 != 0 || declared > largest) {
    fail(Status::invalid_argument, name,
         ": expected its struct's size, as the initializer macro sets it, got ", declared);
  }
  return declared;
}

bool sets_field_past(const void* given, size_t known_size, size_t size) {
  const auto* bytes = static_cast<const char*>(given);
  return known_size < size &&
         std::any_of(bytes + known_size, bytes + size, [](char byte) { return byte != 0; });
}

}  // namespace gatefuse::capi

using namespace gatefuse;

const char* gf_last_error() { return capi::last_error.data(); }

const char* gf_version() { return GATEFUSE_VERSION; }

const char* gf_type_name(gf_type type) {
  const TypeInfo* info = find_type(static_cast<Type>(type));
  return info != nullptr ? info->name : nullptr;
}

int64_t gf_row_bytes(gf_type type, int64_t values) {
  const TypeInfo* info = find_type(static_cast<Type>(type));
  if (info == nullptr || values < 0 || values > INT64_MAX / 8 || values % info->block_values != 0) return -1;
  return row_bytes(info->type, values);
}
