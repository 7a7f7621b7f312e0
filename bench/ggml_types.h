// Our types in the ggml that the program links, which may be a fork or an older release.
#pragma once

#include <ggml.h>

#include "base/error.h"
#include "base/type.h"

namespace gatefuse::bench {

// ggml aborts or divides by zero on a type that it lacks.
inline ggml_type to_ggml(Type type) {
  const TypeInfo& info = type_info(type);
  const auto number = static_cast<int>(type);
  if (number < GGML_TYPE_COUNT) {
    const auto theirs = static_cast<ggml_type>(number);
    if (ggml_blck_size(theirs) == info.block_values &&
        ggml_type_size(theirs) == static_cast<size_t>(info.block_bytes))
      return theirs;
  }
  fail(Status::unsupported, "this build of ggml does not have the format ", info.name);
}

}  // namespace gatefuse::bench
