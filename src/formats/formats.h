// The one place where a run-time type becomes a format.
#pragma once

#include <array>

#include "base/error.h"
#include "formats/list.h"

namespace gatefuse::formats {

#define GATEFUSE_FORMAT_TYPE(Format) Format::type,
inline constexpr std::array decodable_types{GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_FORMAT_TYPE)};
#undef GATEFUSE_FORMAT_TYPE

constexpr bool is_decodable(Type type) {
  for (const Type known : decodable_types) {
    if (known == type) return true;
  }
  return false;
}

// Calls `visitor(Format{})`.
template <class Visitor>
decltype(auto) visit(Type type, Visitor&& visitor) {
  switch (type) {
#define GATEFUSE_FORMAT_CASE(Format) \
  case Format::type:                 \
    return visitor(Format{});
    GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_FORMAT_CASE)
#undef GATEFUSE_FORMAT_CASE
    default:
      fail(Status::unsupported, "there is no decoder for ", type);
  }
}

}  // namespace gatefuse::formats
