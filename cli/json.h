// The output of --json.
#pragma once

#include <cstdio>
#include <nlohmann/json.hpp>

#include "progress.h"

namespace gatefuse::cli {

using Json = nlohmann::ordered_json;

// Always valid, and ASCII only: invalid UTF-8 becomes U+FFFD, and NaN and the infinities become null.
inline void print_json(const Json& document) {
  clear_progress();
  std::puts(document.dump(2, ' ', true, Json::error_handler_t::replace).c_str());
}

}  // namespace gatefuse::cli
