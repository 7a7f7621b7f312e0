#pragma once

#include "conformance/problem.h"

namespace gatefuse::conformance {

// Expects the reference's tokens but for near ties, and the counts and log-probabilities that go with them.
void expect_samples(Problem& problem, const Sample& call);
// The same for one token of a call in host memory.
bool may_draw(const Sample& call, int64_t row, int32_t token);

}  // namespace gatefuse::conformance
