// Checks a chain against the reference, each block on the input that it really got.
#pragma once

#include "chain/chain_run.h"
#include "conformance/verdict.h"

namespace gatefuse::cli {

// Up to `count` different places, spread over the tokens and the layers.
std::vector<SampledRow> spread_samples(size_t layers, int64_t tokens, int64_t count);
// A verdict for each sample, from the reference.
std::vector<conformance::Verdict> judge_samples(const Chain& chain, std::span<const SampledRow> samples,
                                                Arithmetic arithmetic);
conformance::Verdict summarize(std::span<const conformance::Verdict> verdicts);

bool all_finite(const Tensor& floats);  // dense F32 in host memory

struct Audit {
  Trace trace;
  conformance::Verdict verdict;
};
// It also checks that the whole output is finite, and has the bits of a timed run.
Audit audit(const Chain& chain, ChainRun& run, Arithmetic arithmetic, int64_t samples);

}  // namespace gatefuse::cli
