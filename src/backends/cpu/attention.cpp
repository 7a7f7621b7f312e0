#include "backends/cpu/operators.h"
namespace gatefuse::cpu {
void execute(Context&, const Attention&) { fail(Status::unsupported, "cpu: attention"); }
void execute(Context&, const CachedAttention&) { fail(Status::unsupported, "cpu: cached_attention"); }
}  // namespace gatefuse::cpu
