#pragma once

#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "base/text.h"

namespace gatefuse::fuzz {

inline void require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "broken property: %s\n", property);
  std::abort();
}

// Bad input may be refused, but only with an Error that is safe to print.
template <class Body>
void allow_refusal(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    require(error.status() != Status::internal, "no input causes an internal error");
    require(printable(error.what()) == error.what(), "messages are printable");
  }
}

}  // namespace gatefuse::fuzz
