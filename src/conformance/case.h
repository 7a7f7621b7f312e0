// The list of cases. Each operator has one file in cases/.
#pragma once

#include "conformance/problem.h"

namespace gatefuse::conformance {

// Every case is judged against the reference, and must give the same bits twice. It may ask for one more
// thing.
enum class Property {
  none,
  threads,    // the same bits on any number of threads
  batches,    // the same bits in batches of any size
  isolation,  // the same bits while other tokens hold NaN, infinity or huge values
  replay,     // the same bits from a recording, made when the buffers held other data
};

struct Case {
  std::string name;  // also seeds the data
  std::function<void(Problem&)> build;
  Property property = Property::none;
  bool small = false;
  bool alone = false;  // needs so much memory that no other case may run beside it
};

using Cases = std::vector<Case>;

void add_attention_cases(Cases& cases);
void add_cached_attention_cases(Cases& cases);
void add_latent_attention_cases(Cases& cases);
void add_dequantize_cases(Cases& cases);
void add_gather_rows_cases(Cases& cases);
void add_linear_cases(Cases& cases);
void add_route_cases(Cases& cases);
void add_expert_matmul_cases(Cases& cases);
void add_expert_gate_up_cases(Cases& cases);
void add_combine_cases(Cases& cases);
void add_moe_experts_cases(Cases& cases);
void add_moe_layer_cases(Cases& cases);
void add_residual_norm_cases(Cases& cases);
void add_qk_norm_rope_cases(Cases& cases);
void add_gated_activation_cases(Cases& cases);
void add_hadamard_cases(Cases& cases);
void add_split_qkv_cases(Cases& cases);
void add_kv_append_cases(Cases& cases);
void add_recurrence_cases(Cases& cases);
void add_sample_cases(Cases& cases);
void add_accept_drafts_cases(Cases& cases);
void add_stream_norm_cases(Cases& cases);
void add_sparse_attention_cases(Cases& cases);
void add_transposed_matmul_cases(Cases& cases);

inline constexpr std::array case_lists{add_moe_layer_cases,
                                       add_moe_experts_cases,
                                       add_expert_gate_up_cases,
                                       add_expert_matmul_cases,
                                       add_linear_cases,
                                       add_route_cases,
                                       add_combine_cases,
                                       add_dequantize_cases,
                                       add_gather_rows_cases,
                                       add_residual_norm_cases,
                                       add_qk_norm_rope_cases,
                                       add_gated_activation_cases,
                                       add_split_qkv_cases,
                                       add_kv_append_cases,
                                       add_attention_cases,
                                       add_cached_attention_cases,
                                       add_latent_attention_cases,
                                       add_recurrence_cases,
                                       add_sample_cases,
                                       add_hadamard_cases,
                                       add_stream_norm_cases,
                                       add_sparse_attention_cases,
                                       add_transposed_matmul_cases,
                                       add_accept_drafts_cases};

}  // namespace gatefuse::conformance
