/* Tensors, and one struct of arguments for each operator. Include gatefuse.h, which runs them:
 *
 *   gf_linear call = GF_LINEAR_INIT;
 *   call.x = ...;
 *   gf_run(device, &call.op, &execution);
 *
 * Shapes are row-major: T tokens, E experts, k experts a token, H hidden size, N output rows, K row length.
 * "floats" are F32, F16 or BF16, "packed" is any weight format, and "ids" are I32 or I64. A field is
 * described where it first appears.
 */
#ifndef GATEFUSE_OPERATORS_H
#define GATEFUSE_OPERATORS_H

#include <stdint.h>

/* GGUF's numbers. gf_query says which of them an operator takes. */
typedef int32_t gf_type;
enum {
  GF_F32 = 0,
  GF_F16 = 1,
  GF_Q4_0 = 2,
  GF_Q4_1 = 3,
  GF_Q5_0 = 6,
  GF_Q5_1 = 7,
  GF_Q8_0 = 8,
  GF_Q8_1 = 9,
  GF_Q2_K = 10,
  GF_Q3_K = 11,
  GF_Q4_K = 12,
  GF_Q5_K = 13,
  GF_Q6_K = 14,
  GF_Q8_K = 15,
  GF_IQ2_XXS = 16,
  GF_IQ2_XS = 17,
  GF_IQ3_XXS = 18,
  GF_IQ1_S = 19,
  GF_IQ4_NL = 20,
  GF_IQ3_S = 21,
  GF_IQ2_S = 22,
  GF_IQ4_XS = 23,
  GF_I8 = 24,
  GF_I16 = 25,
  GF_I32 = 26,
  GF_I64 = 27,
  GF_F64 = 28,
  GF_IQ1_M = 29,
  GF_BF16 = 30,
  GF_TQ1_0 = 34,
  GF_TQ2_0 = 35,
  GF_MXFP4 = 39,
  GF_NVFP4 = 40,
  GF_Q1_0 = 41,
  GF_Q2_0 = 42,
  GF_F8_E4M3 = 43
};

enum { GF_MAX_RANK = 4 };

/* A view that owns nothing. Rank 0 leaves an optional argument out.
 * Strides count bytes, with any sign; all zero means dense. The last axis is contiguous, so its stride is 0
 * or the size of one element or block. To repeat a row of F32, give {0, 4}. */
typedef struct gf_tensor {
  void* data; /* an address on the device; only outputs are written */
  gf_type type;
  int32_t rank;
  int64_t shape[GF_MAX_RANK]; /* in values, also for packed types */
  int64_t strides[GF_MAX_RANK];
} gf_tensor;

typedef int32_t gf_precision;
enum {
  GF_PRECISION_FAST = 0, /* activations may be rounded to 8 bits */
  GF_PRECISION_EXACT = 1 /* activations keep at least 11 significant bits */
};

typedef int32_t gf_score;
enum { GF_SCORE_SOFTMAX = 0, GF_SCORE_SIGMOID = 1 };

/* Of a gate g and an up value u, with s the logistic function. */
typedef int32_t gf_activation;
enum {
  GF_ACTIVATION_SWIGLU = 0,         /* g s(g) u */
  GF_ACTIVATION_SITU = 1,           /* gate_cap tanh(g / gate_cap) s(g) up_cap tanh(u / up_cap) */
  GF_ACTIVATION_SWIGLU_CLAMPED = 2, /* g s(alpha g) (u + 1), with g <= limit and |u| <= limit */
  GF_ACTIVATION_GEGLU = 3,          /* gelu(g) u, in the tanh form */
  GF_ACTIVATION_GLU = 4,            /* s(g) u */
  GF_ACTIVATION_BILINEAR = 5        /* g u */
};

enum {
  GF_OP_DEQUANTIZE = 1,
  GF_OP_GATHER_ROWS = 2,
  GF_OP_LINEAR = 3,
  GF_OP_ROUTE = 4,
  GF_OP_EXPERT_MATMUL = 5,
  GF_OP_EXPERT_GATE_UP = 6,
  GF_OP_COMBINE = 7,
  GF_OP_MOE_EXPERTS = 8,
  GF_OP_MOE_LAYER = 9,
  GF_OP_RESIDUAL_NORM = 10,
  GF_OP_QK_NORM_ROPE = 11,
  GF_OP_GATED_ACTIVATION = 12,
  GF_OP_SPLIT_QKV = 13,
  GF_OP_KV_APPEND = 14,
  GF_OP_ATTENTION = 15,
  GF_OP_CACHED_ATTENTION = 16,
  GF_OP_CAUSAL_CONV = 17,
  GF_OP_GATED_DELTA = 18,
  GF_OP_SAMPLE = 19,
  GF_OP_HADAMARD = 20,
  GF_OP_LATENT_ATTENTION = 21,
  GF_OP_STREAM_NORM = 22,
  GF_OP_SELECT_BLOCKS = 23,
  GF_OP_SPARSE_ATTENTION = 24,
  GF_OP_TRANSPOSED_MATMUL = 25,
  GF_OP_ACCEPT_DRAFTS = 26
};

/* The start of every operator's struct. */
typedef struct gf_operator {
  uint32_t size; /* of the whole struct */
  int32_t kind;  /* GF_OP_* */
} gf_operator;

#ifdef __cplusplus
#define GF_OPERATOR_INIT(type, kind) gf_operator_<type>(kind)
extern "C++" template <class Call>
constexpr Call gf_operator_(int32_t kind) {
  Call call{};
  call.op = {sizeof(Call), kind};
  return call;
}
#else
#define GF_OPERATOR_INIT(type, kind) \
  {                                  \
    .op = { sizeof(type), kind }     \
  }
#endif

/* out = the decoded values of weight. */
typedef struct gf_dequantize {
  gf_operator op;
  gf_tensor weight; /* packed [..., K] */
  gf_tensor out;    /* floats of the same shape */
} gf_dequantize;
#define GF_DEQUANTIZE_INIT GF_OPERATOR_INIT(gf_dequantize, GF_OP_DEQUANTIZE)

/* out[t] = the decoded row weight[ids[t]], or zeros for an id outside weight. */
typedef struct gf_gather_rows {
  gf_operator op;
  gf_tensor weight; /* packed [N, K] */
  gf_tensor ids;    /* ids [T] */
  gf_tensor out;    /* floats [T, K] */
} gf_gather_rows;
#define GF_GATHER_ROWS_INIT GF_OPERATOR_INIT(gf_gather_rows, GF_OP_GATHER_ROWS)

/* out[t] = weight x[t] + bias. The same call can take in what a layer does around it: either a norm before it
 * and further weights beside it, or a residual after it. */
typedef struct gf_linear {
  gf_operator op;
  gf_tensor x;      /* floats [T, K] */
  gf_tensor weight; /* packed [N, K] */
  gf_tensor out;    /* floats [T, N], or as wide as all the weights have rows */
  gf_precision precision;
  int32_t batch_invariant; /* if not 0, a token's bits do not depend on the rest of the batch */
  gf_tensor bias;          /* optional floats [N] */

  gf_tensor norm_weight;               /* optional floats [K]: x is read as rms(x) norm_weight */
  gf_tensor weight2, weight3, weight4; /* optional packed [any, K]: their results follow the first's in out */
  gf_tensor bias2, bias3, bias4;
  gf_tensor residual;   /* optional floats [T, N], which may be out: out = residual + residual_scale (...) */
  float eps;            /* of the norm; 0 means 1e-6 */
  float residual_scale; /* 0 means 1 */
  int32_t settled;      /* if not 0, no call that is still queued writes a weight or a bias */
  int32_t reserved;     /* must be 0 */

  /* Optional F32 [1]: a factor on all values of a weight, as NVFP4 and F8_E4M3 come with. */
  gf_tensor weight_scale, weight_scale2, weight_scale3, weight_scale4;
} gf_linear;
#define GF_LINEAR_INIT GF_OPERATOR_INIT(gf_linear, GF_OP_LINEAR)

/* Chooses each token's experts, best first, and weighs them by their scores. */
typedef struct gf_route {
  gf_operator op;
  gf_tensor logits;  /* floats [T, E] */
  gf_tensor ids;     /* output, I32 [T, k] */
  gf_tensor weights; /* output, F32 [T, k] */
  int32_t top_k;     /* k */
  gf_score score;
  int32_t unnormalized;     /* if not 0, a token's weights are not divided by their sum */
  float scale;              /* multiplies the weights; 0 means 1 */
  int32_t groups;           /* of experts; 0 means 1 */
  int32_t top_groups;       /* how many of them take part; 0 means 1 */
  gf_tensor selection_bias; /* optional floats [E], added to the scores for the ranking only */
} gf_route;
#define GF_ROUTE_INIT GF_OPERATOR_INIT(gf_route, GF_OP_ROUTE)

/* out[t, s] = weight[ids[t, s]] x + bias[ids[t, s]], or zeros for an id outside the bank. */
typedef struct gf_expert_matmul {
  gf_operator op;
  gf_tensor x;      /* floats [T, K] or [T, k, K] */
  gf_tensor weight; /* packed [E, N, K] */
  gf_tensor ids;    /* ids [T, k] */
  gf_tensor out;    /* floats [T, k, N] */
  gf_precision precision;
  int32_t batch_invariant;
  gf_tensor bias;         /* optional floats [E, N] */
  gf_tensor weight_scale; /* optional F32 [E]: a factor on all of an expert's weights */
} gf_expert_matmul;
#define GF_EXPERT_MATMUL_INIT GF_OPERATOR_INIT(gf_expert_matmul, GF_OP_EXPERT_MATMUL)

/* out[t] = x[t] weight, or with ids out[t, s] = x weight[ids[t, s]]. This is the gradient of the input of
 * gf_linear and gf_expert_matmul, if x is that of their output. */
typedef struct gf_transposed_matmul {
  gf_operator op;
  gf_tensor x;            /* floats [T, N], or with ids also [T, k, N] */
  gf_tensor weight;       /* packed [N, K], or with ids [E, N, K] */
  gf_tensor ids;          /* optional ids [T, k] */
  gf_tensor out;          /* floats [T, K], or with ids [T, k, K] */
  gf_tensor weight_scale; /* optional F32 [1] or [E] */
} gf_transposed_matmul;
#define GF_TRANSPOSED_MATMUL_INIT GF_OPERATOR_INIT(gf_transposed_matmul, GF_OP_TRANSPOSED_MATMUL)

/* out[t, s] = activation(gate[id] x + gate_bias[id], up[id] x + up_bias[id]), with id = ids[t, s]. */
typedef struct gf_expert_gate_up {
  gf_operator op;
  gf_tensor x;        /* floats [T, K] or [T, k, K] */
  gf_tensor gate, up; /* packed [E, N, K]; they may be views into one merged bank */
  gf_tensor ids;      /* ids [T, k] */
  gf_tensor out;      /* floats [T, k, N] */
  gf_precision precision;
  int32_t batch_invariant;
  gf_tensor gate_bias, up_bias; /* optional floats [E, N] */
  gf_activation activation;
  float gate_cap, up_cap, limit, alpha; /* 0 means 4, 25, 7 and 1.702 */
  int32_t reserved;                     /* must be 0 */
  gf_tensor gate_scale, up_scale;       /* optional F32 [E] */
} gf_expert_gate_up;
#define GF_EXPERT_GATE_UP_INIT GF_OPERATOR_INIT(gf_expert_gate_up, GF_OP_EXPERT_GATE_UP)

/* out[t] = the sum over s of weights[t, s] slots[t, s], plus logistic(shared_gate[t]) shared[t]. */
typedef struct gf_combine {
  gf_operator op;
  gf_tensor slots;       /* floats [T, k, H] */
  gf_tensor weights;     /* floats [T, k] */
  gf_tensor out;         /* floats [T, H] */
  gf_tensor shared;      /* optional floats [T, H] */
  gf_tensor shared_gate; /* optional floats [T]; without it, shared has weight 1 */
} gf_combine;
#define GF_COMBINE_INIT GF_OPERATOR_INIT(gf_combine, GF_OP_COMBINE)

/* Gate/up, down and combine in one call, for an engine that does its own routing. */
typedef struct gf_moe_experts {
  gf_operator op;
  gf_tensor x;        /* floats [T, H] */
  gf_tensor gate, up; /* packed [E, ffn, H] */
  gf_tensor down;     /* packed [E, H, ffn] */
  gf_tensor ids;      /* ids [T, k] */
  gf_tensor weights;  /* floats [T, k] */
  gf_tensor out;      /* floats [T, H]; may be x itself */
  gf_precision precision;
  int32_t batch_invariant;
  gf_tensor gate_bias, up_bias;
  gf_tensor down_bias; /* optional floats [E, H], added before the weighting */
  gf_activation activation;
  float gate_cap, up_cap, limit, alpha;
  int32_t first_expert; /* the id of the banks' first expert, if they hold only a range */
  gf_tensor gate_scale, up_scale, down_scale; /* optional F32 [E] */
} gf_moe_experts;
#define GF_MOE_EXPERTS_INIT GF_OPERATOR_INIT(gf_moe_experts, GF_OP_MOE_EXPERTS)

/* The layer: out = moe(x), which is the router, gf_route, gf_moe_experts and the shared expert.
 * With norm_weight, the block: out = x + residual_scale moe(rms(x) norm_weight). */
typedef struct gf_moe_layer {
  gf_operator op;
  gf_tensor x, out; /* floats [T, H]; they may be the same view */
  gf_tensor router; /* packed [E, H] */
  gf_tensor gate, up, down;
  gf_precision precision;
  int32_t batch_invariant;

  int32_t top_k;
  gf_score score;
  int32_t unnormalized;
  float scale;
  int32_t groups, top_groups;
  gf_tensor selection_bias;
  gf_tensor router_bias; /* optional floats [E], added to the logits */

  gf_activation activation;
  float gate_cap, up_cap, limit, alpha;
  int32_t first_expert;
  gf_tensor gate_bias, up_bias, down_bias;

  gf_tensor shared_gate, shared_up; /* optional packed [S, H]: a dense expert that every token takes */
  gf_tensor shared_down;            /* packed [H, S], with those two */
  gf_tensor shared_router;          /* optional floats [H]: its weight is logistic(shared_router . x) */

  gf_tensor norm_weight; /* optional floats [H] */
  float eps;             /* 0 means 1e-6 */
  float residual_scale;  /* 0 means 1 */

  gf_tensor chosen_ids;     /* optional output, I32 [T, k] */
  gf_tensor chosen_weights; /* optional output, F32 [T, k] */

  gf_tensor gate_scale, up_scale, down_scale;                      /* optional F32 [E] */
  gf_tensor shared_gate_scale, shared_up_scale, shared_down_scale; /* optional F32 [1] */
} gf_moe_layer;
#define GF_MOE_LAYER_INIT GF_OPERATOR_INIT(gf_moe_layer, GF_OP_MOE_LAYER)

/* A residual update, a norm, or both in one pass. With r = rows[t]:
 *   with y,    x += layer_scale (y + bias) if either of those is given, and otherwise gate[r] y;
 *   with out,  out = (rms(x) weight (1 + scale[r]) + shift[r]) out_scale.
 * A row outside the tables reads as NaN. */
typedef struct gf_residual_norm {
  gf_operator op;
  gf_tensor x;                  /* floats [T, H]; written if y is given */
  gf_tensor y;                  /* optional floats [T, H] */
  gf_tensor out;                /* optional floats [T, H]; may be y itself, or x if there is no y */
  gf_tensor weight;             /* optional floats [H] */
  float eps;                    /* 0 means 1e-6 */
  float out_scale;              /* 0 means 1 */
  gf_tensor rows;               /* optional ids [T]; without it, every token takes row 0 */
  gf_tensor gate, scale, shift; /* optional floats [R, H] */
  gf_tensor bias, layer_scale;  /* optional floats [H] */
  int32_t centered;             /* if not 0, the norm first takes the mean off x, as a LayerNorm does */
  int32_t reserved;             /* must be 0 */
} gf_residual_norm;
#define GF_RESIDUAL_NORM_INIT GF_OPERATOR_INIT(gf_residual_norm, GF_OP_RESIDUAL_NORM)

/* In place, each head gets bias_scale times its bias. A head of q or k is then normalized, weighted and
 * rotated, and q is multiplied by q_scale. A position outside the tables reads as NaN. */
typedef struct gf_qk_norm_rope {
  gf_operator op;
  gf_tensor q, k;      /* floats [T, heads, size] or [B, T, heads, size], each with a head count of its own */
  gf_tensor cos, sin;  /* optional F32 [T, pairs]; unlike in other tensors, the last axis takes any stride */
  gf_tensor positions; /* optional ids [T] or [B, T]: each token's row of tables of any length */
  int32_t interleaved; /* if not 0, dimension 2j turns with 2j + 1, and not j with j + pairs */
  int32_t skip_norm;   /* if not 0, there is no norm and no weight */
  gf_tensor q_weight, k_weight; /* optional floats [size] */
  float eps;                    /* 0 means 1e-6 */
  float q_scale;                /* 0 means 1 */
  gf_tensor v;                  /* optional, like k but of any size; touched only with v_bias or v_weight */
  gf_tensor q_bias, k_bias, v_bias; /* optional floats [heads, size] */
  float bias_scale;                 /* 0 means 1 */
  int32_t reserved;

  /* Optional: gf_kv_append of k and v at `positions` follows. No call that is still queued may then write an
   * argument other than q, k, v and the caches. */
  gf_tensor k_cache, v_cache, slots, page_table;
  gf_tensor v_weight; /* optional floats [v's size]: v is normalized and weighted, whatever skip_norm says */
} gf_qk_norm_rope;
#define GF_QK_NORM_ROPE_INIT GF_OPERATOR_INIT(gf_qk_norm_rope, GF_OP_QK_NORM_ROPE)

/* out = activation(gate + gate_bias, up + up_bias) out_scale. */
typedef struct gf_gated_activation {
  gf_operator op;
  gf_tensor gate, up;           /* floats [T, N] or [T, heads, N]; they may be the halves of one panel */
  gf_tensor out;                /* floats of the same shape; may be gate or up itself */
  gf_tensor gate_bias, up_bias; /* optional floats [N] */
  gf_activation activation;
  float gate_cap, up_cap, limit, alpha;
  float out_scale; /* 0 means 1 */
} gf_gated_activation;
#define GF_GATED_ACTIVATION_INIT GF_OPERATOR_INIT(gf_gated_activation, GF_OP_GATED_ACTIVATION)

/* out = H (signs x), the orthonormal Walsh-Hadamard transform of each block of a row. */
typedef struct gf_hadamard {
  gf_operator op;
  gf_tensor x;        /* floats [T, N], or [T, A, B, C] with N = A B C and C a multiple of 16 */
  gf_tensor signs;    /* optional floats [N] */
  gf_tensor out;      /* floats [T, N]; may be x itself */
  int32_t block_size; /* a power of two from 16 to 4096 that divides N */
  int32_t inverse;    /* if not 0, out = signs (H x) */
} gf_hadamard;
#define GF_HADAMARD_INIT GF_OPERATOR_INIT(gf_hadamard, GF_OP_HADAMARD)

/* Copies three ranges of columns, bit for bit. */
typedef struct gf_split_qkv {
  gf_operator op;
  gf_tensor qkv;     /* floats [T, q_width + k_width + v_width] */
  gf_tensor q, k, v; /* outputs of the same type, [T, width] */
} gf_split_qkv;
#define GF_SPLIT_QKV_INIT GF_OPERATOR_INIT(gf_split_qkv, GF_OP_SPLIT_QKV)

/* k_cache[slots[t], positions[t]] = k[t], rounded to the cache's type, and the same for v. A token whose
 * place lies outside the cache writes nothing. Give each token a place of its own.
 *
 * With a page table, a cache is a pool [pages, page_tokens, kv_heads, size], where page_tokens is a power of
 * two from 16 on. Position p of a slot then lies at [page_table[slot, p / page_tokens], p % page_tokens]. */
typedef struct gf_kv_append {
  gf_operator op;
  gf_tensor k_cache, v_cache; /* floats or Q8_0 [slots, capacity, kv_heads, size]; their sizes may differ */
  gf_tensor k, v;             /* floats [T, kv_heads, size] */
  gf_tensor slots, positions; /* ids [T] */
  gf_tensor page_table;       /* optional I32 [slots, width] */
} gf_kv_append;
#define GF_KV_APPEND_INIT GF_OPERATOR_INIT(gf_kv_append, GF_OP_KV_APPEND)

/* out = out_scale softmax(scale q k^T) v. Head h uses key head h / (heads / kv_heads). The keys and the
 * values each have an even size up to 512. A query that sees no key gives zeros. */
typedef struct gf_attention {
  gf_operator op;
  gf_tensor q;     /* floats [B, Tq, heads, size] */
  gf_tensor k, v;  /* floats of one type, [B, Tk, kv_heads, size or value_size] */
  gf_tensor out;   /* floats [B, Tq, heads, value_size] */
  int32_t causal;  /* if not 0, query i sees the keys up to i + Tk - Tq */
  float scale;     /* 0 means 1 / sqrt(size) */
  float out_scale; /* 0 means 1 */
  int32_t batch_invariant;
} gf_attention;
#define GF_ATTENTION_INIT GF_OPERATOR_INIT(gf_attention, GF_OP_ATTENTION)

/* Causal attention of S sequences over a cache, with each one's last query at its last key. A sequence whose
 * slot or length lies outside the cache reads nothing and gives zeros. */
typedef struct gf_cached_attention {
  gf_operator op;
  gf_tensor q;                /* floats [T, heads, size]: the sequences' queries, end to end */
  gf_tensor k_cache, v_cache; /* of one type, as in gf_kv_append */
  gf_tensor query_starts;     /* I32 [S], ascending; the last sequence ends at T */
  gf_tensor key_lengths;      /* I32 [S], with the keys of this call's queries */
  gf_tensor slots;            /* I32 [S] */
  gf_tensor out;              /* floats [T, heads, value_size] */
  float scale;
  int32_t batch_invariant;
  int64_t window;  /* how many keys a query sees, its own included; 0 means all */
  gf_tensor sinks; /* optional floats [heads]: one more logit in the denominator, which is not scaled */
  gf_tensor page_table;
  gf_tensor gate; /* optional F32, shaped as out, which is then F32 too and gets the factor s(gate) */
} gf_cached_attention;
#define GF_CACHED_ATTENTION_INIT GF_OPERATOR_INIT(gf_cached_attention, GF_OP_CACHED_ATTENTION)

/* Multi-head latent attention (MLA) over a cache whose rows are a token's latent and then its rotated part.
 * The whole row is the key of every head, and the latent is the value. The rest is as in gf_cached_attention.
 */
typedef struct gf_latent_attention {
  gf_operator op;
  gf_tensor q;        /* floats [T, heads, latent_size], a multiple of 8 up to 512 */
  gf_tensor q_rotary; /* floats [T, heads, rotary_size], a multiple of 8 up to 64 */
  gf_tensor cache;    /* floats or Q8_0 [slots, capacity, 1, latent_size + rotary_size] */
  gf_tensor query_starts, key_lengths, slots;
  gf_tensor page_table; /* optional */
  gf_tensor out;        /* floats, shaped as q */
  float scale;          /* 0 means 1 / sqrt(latent_size + rotary_size) */
  int32_t batch_invariant;
} gf_latent_attention;
#define GF_LATENT_ATTENTION_INIT GF_OPERATOR_INIT(gf_latent_attention, GF_OP_LATENT_ATTENTION)

/* out[t, c] = the sum over j of weight[c, j] x[t - (W - 1) + j, c], within each of S sequences. A sequence
 * whose slot lies outside the state touches none, and gives zeros. Give each a slot of its own. */
typedef struct gf_causal_conv {
  gf_operator op;
  gf_tensor x;       /* floats [T, C]: the sequences' tokens, end to end */
  gf_tensor weight;  /* floats [C, W], with W from 2 to 8 */
  gf_tensor state;   /* F32 [slots, W - 1, C], read and written: a sequence's last inputs, oldest first */
  gf_tensor starts;  /* I32 [S], ascending; the last sequence ends at T */
  gf_tensor slots;   /* I32 [S] */
  gf_tensor lengths; /* optional I32 [S], with this call's tokens: a sequence with no others starts from 0 */
  gf_tensor out;     /* floats [T, C] */
  int32_t silu;      /* if not 0, each sum y becomes y s(y) */
  int32_t
      dilation; /* 0 means 1: the taps lie this many tokens apart, and the state has as many times the rows */
  /* Optional I32 [T]: the state after each token goes to this slot, so that tokens can be taken back. One
   * outside the state stands for the sequence's own, which only its last token may name. Name no other twice.
   */
  gf_tensor token_slots;
} gf_causal_conv;
#define GF_CAUSAL_CONV_INIT GF_OPERATOR_INIT(gf_causal_conv, GF_OP_CAUSAL_CONV)

/* The gated delta rule, over sequences as above. With a head's state S, token by token:
 *   k /= sqrt(|k|^2 + eps);  q /= sqrt((|q|^2 + eps) key_size)
 *   S *= exp(decay_scale softplus(decay + decay_bias))
 *   S += k (s(strength) (v - S^T k))^T;  out = S^T q */
typedef struct gf_gated_delta {
  gf_operator op;
  gf_tensor q, k;                    /* floats [T, key_heads, key_size] */
  gf_tensor v;                       /* floats [T, heads, value_size]; sizes are multiples of 16 up to 256 */
  gf_tensor decay, strength;         /* floats [T, heads] */
  gf_tensor decay_bias, decay_scale; /* floats [heads] */
  gf_tensor state;                   /* F32 [slots, heads, key_size, value_size], read and written */
  gf_tensor starts, slots, lengths;
  gf_tensor out;       /* floats, shaped as v */
  int32_t tiled_heads; /* if not 0, head h uses key head h % key_heads, and not h / (heads / key_heads) */
  float eps;           /* 0 means 1e-6 */

  /* Optional, all four or none: the rest of the layer. q, k, v, decay, strength and out are then F32. */
  gf_tensor convolution; /* floats [C, W]: [q | k | v] first go through gf_causal_conv, with silu */
  gf_tensor past;        /* F32 [slots, W - 1, C], the state of that */
  gf_tensor norm_weight; /* floats [value_size]: each head becomes rms(out) norm_weight gate s(gate) */
  gf_tensor gate;        /* F32, shaped as v */
  /* Optional with those, I32 [S key_heads]: zeros, which the call leaves as zeros. They allow CUDA's fused
   * kernels, whose result is right only if the starts rise from 0, the slots exist, and no call that is still
   * queued writes an argument other than those with an entry for each token. */
  gf_tensor counters;
  int32_t batch_invariant; /* a call without counters always is */
  int32_t logistic_gate;   /* if not 0, the gate's factor is s(gate) alone */
  gf_tensor token_slots;   /* as in gf_causal_conv */
} gf_gated_delta;
#define GF_GATED_DELTA_INIT GF_OPERATOR_INIT(gf_gated_delta, GF_OP_GATED_DELTA)

/* The step of a model with S residual streams. For each stream of a token:
 *   with y,  x += y_scale share y;  and then  out = rms(x) weight out_scale
 * The share is s(gate). With a query and a key it is s(sign(a) sqrt(max(|a|, 1e-6))), where
 * a = query . key / sqrt(H). With neither it is 1. */
typedef struct gf_stream_norm {
  gf_operator op;
  gf_tensor x;          /* F32 [T, S, H]; written if y is given */
  gf_tensor weight;     /* floats [S, H] */
  gf_tensor y;          /* optional floats [T, H] */
  gf_tensor gate;       /* optional floats [T, S] */
  gf_tensor query, key; /* optional floats [T, S, H] */
  gf_tensor out;        /* floats [T, S, H]; may be the query itself, or x if there is no y */
  float y_scale;        /* 0 means 1 */
  int32_t overwrite;    /* if not 0, x counts as zeros, whatever it holds */
  float eps;            /* 0 means 1e-6 */
  float out_scale;      /* 0 means 1 */
} gf_stream_norm;
#define GF_STREAM_NORM_INIT GF_OPERATOR_INIT(gf_stream_norm, GF_OP_STREAM_NORM)

/* Chooses blocks of neighbouring keys for gf_sparse_attention. A block's key is the cache's row at its last
 * position, and its score is the sum over the heads of max(q . key, 0). A token's list holds the top_k best
 * of its whole blocks in rising order, then its own block if that is not whole, and then -1. */
typedef struct gf_select_blocks {
  gf_operator op;
  gf_tensor q;                /* floats [T, heads, size]; the size is a multiple of 16 up to 256 */
  gf_tensor k_cache;          /* F16 or Q8_0 with one head, laid out as in gf_kv_append */
  gf_tensor slots, positions; /* I32 [T] */
  gf_tensor page_table;
  gf_tensor blocks; /* output, I32 [T, top_k + 1] */
  int32_t block_tokens;
  int32_t top_k;
} gf_select_blocks;
#define GF_SELECT_BLOCKS_INIT GF_OPERATOR_INIT(gf_select_blocks, GF_OP_SELECT_BLOCKS)

/* Attention to the keys of each token's listed blocks, up to its own position. It reads no others. */
typedef struct gf_sparse_attention {
  gf_operator op;
  gf_tensor q;
  gf_tensor k_cache, v_cache; /* F16 or Q8_0, with any number of heads */
  gf_tensor blocks;           /* I32 [T, any]; only as many entries count as blocks have begun */
  gf_tensor slots, positions, page_table;
  gf_tensor gate; /* optional floats, shaped as q: out gets the factor s(gate) */
  gf_tensor out;  /* floats, shaped as q */
  int32_t block_tokens;
  float scale;
  int32_t batch_invariant;
  int32_t reserved;
} gf_sparse_attention;
#define GF_SPARSE_ATTENTION_INIT GF_OPERATOR_INIT(gf_sparse_attention, GF_OP_SPARSE_ATTENTION)

/* Draws one token from each of R rows of V logits.
 * 1. The bias is added, the penalties apply, and the tokens that the mask leaves out are dropped.
 * 2. top_k, top_p and min_p cut the candidates down, in that order. Tokens that tie at a cut all stay.
 * 3. The temperature applies, and a candidate is drawn, by the seed and the position.
 *
 * All but logits and tokens are optional, and a setting that is out of range changes nothing. */
typedef struct gf_sample {
  gf_operator op;
  gf_tensor logits;       /* F32 [R, V] */
  gf_tensor tokens;       /* output, I32 [R]: a token, or one of GF_SAMPLE_* */
  gf_tensor temperatures; /* F32 [R]; 0, the default, takes the largest logit */
  gf_tensor top_k;        /* I32 [R]; 0 keeps all */
  gf_tensor top_p;        /* F32 [R]: keeps the fewest whose probabilities reach this share */
  gf_tensor min_p;        /* F32 [R]: keeps those at least this likely, relative to the likeliest */
  gf_tensor seeds;        /* I64 [R] */
  gf_tensor positions;    /* I32 [R] */

  /* Each table comes with I32 [R] that names its row for each row of logits. Any other number means none. */
  gf_tensor bias, bias_rows; /* F32 [any, V] */
  gf_tensor mask, mask_rows; /* I32 [any, ceil(V / 32)]: bit v % 32 of word v / 32 allows token v */
  /* I32 [any, V]: twice the times that a token was drawn, plus 1 if the prompt holds it. The draw is counted,
   * so give each row of logits a row of its own. */
  gf_tensor counts, count_rows;
  gf_tensor penalties; /* with counts, F32 [R, 3]: repetition, presence and frequency */

  /* Outputs, of the logits as they were given. */
  gf_tensor log_probabilities;     /* F32 [R], of the drawn tokens */
  gf_tensor top_tokens;            /* I32 [R, N], the likeliest first; N is at most V and 32 */
  gf_tensor top_log_probabilities; /* with top_tokens, F32 [R, N] */

  /* With counts, I32 [R] each: row r takes the last depths[r] of drafts[0] to drafts[r] as drawn too. No draw
   * is then counted, so rows may share their counts. */
  gf_tensor drafts, depths;
} gf_sample;
#define GF_SAMPLE_INIT GF_OPERATOR_INIT(gf_sample, GF_OP_SAMPLE)

enum {
  GF_SAMPLE_UNUSABLE_LOGITS = -1, /* a logit is NaN, or the largest is not finite */
  GF_SAMPLE_NOTHING_ALLOWED = -2  /* the mask and the bias leave no token */
};

/* Finds how far the drafts of each of S sequences were right. A sequence's first token is kept, and each
 * further one if the token before it is kept and drew it. A negative draw matches nothing. */
typedef struct gf_accept_drafts {
  gf_operator op;
  gf_tensor tokens, draws; /* I32 [T] */
  gf_tensor starts;        /* I32 [S], ascending; the last sequence ends at T */
  /* Outputs, I32 [S]: the last token that is kept, and its draw. Both are -1 for a sequence without tokens.
   */
  gf_tensor rows, next_tokens;
  gf_tensor table, chosen; /* optional I32 [N, T], and the output [N, S]: table[n, rows[s]], or -1 */
  /* Optional, as in gf_sample, with I32 [S]: the draws of the tokens that are kept are counted. */
  gf_tensor counts, count_rows;
} gf_accept_drafts;
#define GF_ACCEPT_DRAFTS_INIT GF_OPERATOR_INIT(gf_accept_drafts, GF_OP_ACCEPT_DRAFTS)

#endif
