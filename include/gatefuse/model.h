/* Whole language models from GGUF files: token ids in, logits or sampled tokens out. This header is C99, and
 * follows the rules of gatefuse.h. Calls on one model take turns, and are done on return.
 */
#ifndef GATEFUSE_MODEL_H
#define GATEFUSE_MODEL_H

#include "gatefuse/gatefuse.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The weights on a device, and the state of a fixed number of sequences. */
typedef struct gf_model gf_model;

enum { GF_CPU_EXPERTS_AUTO = 0, GF_CPU_EXPERTS_NONE = -1, GF_CPU_EXPERTS_ALL = INT32_MAX };

/* These serve the gf_engine of engine.h too. */
typedef struct gf_model_options {
  uint32_t size;
  int32_t context; /* the tokens of each sequence; 0 means the trained length, or what the memory holds */
  /* How many run at once. 0 means 1 for a gf_model, and for a gf_engine 16 or what the memory holds. */
  int32_t sequences;
  int32_t chunk_tokens; /* the most in one pass through the layers; 0 means 4096, or 1024 on the CPU */
  /* On a GPU, how many of the first layers keep their experts in host memory, and run them on the CPU. By
   * default, a model that does not fit keeps a cache of its experts on the GPU instead. */
  int32_t cpu_expert_layers;
  int32_t threads; /* for those experts; 0 takes all that the process may use */
  gf_precision precision;
  int32_t batch_invariant; /* if not 0, a sequence's logits do not depend on its neighbours or its chunks */
  size_t device_bytes;     /* the most to use, of each GPU; 0 means what is free */
  /* Optional; called while loading. A result other than 0 cancels it, with GF_INVALID_ARGUMENT. */
  int (*progress)(void* user, size_t done_bytes, size_t total_bytes);
  void* user;
  gf_type kv_type; /* of the KV cache: GF_F16 or GF_Q8_0. It is never F32, so 0 means GF_F16 */
  /* For a gf_engine only: the size of the cache that all requests share, which is at least the context. 0
   * means the context or, if `sequences` is given, what the memory holds of that many contexts. */
  int32_t cache_tokens;
  /* For a gf_engine only: who guesses tokens ahead, so that a step can give several. Null or "auto" is lookup
   * in the text so far, and the MTP head of the file or of an mtp-*.gguf beside it. The others are "none",
   * "lookup", "head", and the path of a head or of a small model with the same vocabulary. */
  const char* draft;
  int64_t draft_tokens; /* in each round, up to 15; 0 follows the acceptance and the load */
} gf_model_options;

/* Its strings live until the model or the engine is closed. */
typedef struct gf_model_info {
  uint32_t size;
  int32_t vocabulary;
  int32_t layers;
  int32_t trained_context;
  int32_t context;
  int32_t sequences;
  int32_t cpu_expert_layers; /* the count */
  int32_t recurrent;         /* if not 0, a sequence cannot be truncated to anything but 0 */
  size_t device_bytes;
  const char* architecture;
  const char* placement; /* one line for people: what lies where */
  int64_t cache_tokens;  /* that the KV cache holds, of all sequences together */
  gf_type kv_type;
  int32_t chunk_tokens;
  const char* drafters; /* for people: who drafts for a gf_engine */
} gf_model_info;

/* Checks the whole file and the memory before it loads anything. `options` may be null. */
GF_API gf_status gf_model_open(const gf_gguf* file, gf_device* device, const gf_model_options* options,
                               gf_model** model);
GF_API void gf_model_close(gf_model* model);
GF_API gf_status gf_model_describe(const gf_model* model, gf_model_info* info);

/* Tokens to append to one sequence, and what to give back. All pointers are to host memory. */
typedef struct gf_feed {
  uint32_t size;
  int32_t sequence;
  const int32_t* tokens;
  int32_t count;
  int32_t logit_rows; /* how many of the last tokens get logits */
  float* logits;      /* [logit_rows, vocabulary] */
  int32_t* sampled;   /* optional: gets a token to follow the last one */
  /* top_k, top_p and min_p cut the candidates down in that order, before the temperature applies. */
  float temperature; /* 0 takes the most likely token */
  int32_t top_k;     /* 0 keeps all */
  float top_p;       /* 0 means 1 */
  float min_p;
  uint64_t seed; /* a draw depends on this and the token's position alone */
} gf_feed;

/* Runs feeds of any lengths together, at most one for each sequence, and all of one size. A call that is
 * refused changes nothing. If the device fails midway, the sequences that were fed are emptied. */
GF_API gf_status gf_model_step(gf_model* model, const gf_feed* feeds, size_t count);

GF_API gf_status gf_model_length(const gf_model* model, int32_t sequence, int32_t* length);
/* Keeps the first `length` tokens. 0 frees the sequence for another text. */
GF_API gf_status gf_model_truncate(gf_model* model, int32_t sequence, int32_t length);

/* Sets `bytes` to the size of the sequence's state and, unless `state` is null, writes it there. */
GF_API gf_status gf_model_save(gf_model* model, int32_t sequence, void* state, size_t capacity,
                               size_t* bytes);
/* Takes what any sequence of the same weights saved, on any device and with this or an earlier release. */
GF_API gf_status gf_model_restore(gf_model* model, int32_t sequence, const void* state, size_t bytes);

#ifdef __cplusplus
}
#endif
#endif
